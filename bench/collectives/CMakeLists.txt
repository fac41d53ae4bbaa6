if(ZERORT_HAS_MPI)
  zerort_add_program(bench_collectives SOURCES main.cpp LIBRARIES zerort_internal MPI::MPI_CXX)
endif()
