# What the ranks of a job run. The tests start it in every way that a job can be started.
file(GLOB ranks_sources CONFIGURE_DEPENDS ranks/*.cpp)
zerort_add_program(comm_ranks SOURCES ${ranks_sources} LIBRARIES zerort_internal)
set_target_properties(comm_ranks PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
target_compile_options(comm_ranks PRIVATE -O1 -ffp-contract=off)

zerort_add_tests(comm LIBRARIES zerort_simulated_gpu PROGRAMS comm_ranks zerort_cli)
target_compile_definitions(comm_tests PRIVATE ZERORT_COMM_RANKS="$<TARGET_FILE:comm_ranks>")

if(ZERORT_HAS_MPI)
  target_link_libraries(comm_ranks PRIVATE MPI::MPI_CXX)
  target_compile_definitions(comm_ranks PRIVATE ZERORT_HAS_MPI)
  target_compile_definitions(comm_tests PRIVATE ZERORT_MPIRUN="${MPIEXEC_EXECUTABLE}")
else()
  target_compile_definitions(comm_tests PRIVATE ZERORT_MPIRUN="")
endif()
