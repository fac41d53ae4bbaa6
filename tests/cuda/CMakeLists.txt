zerort_add_tests(cuda LIBRARIES zerort_simulated_gpu PROGRAMS zerort_cli)
target_sources(cuda_tests PRIVATE ${PROJECT_SOURCE_DIR}/cli/stand_in.cpp)
if(NOT ZERORT_HAS_CUDA)
  return()
endif()

# These need CUDA's or NCCL's headers.
file(GLOB sources CONFIGURE_DEPENDS toolkit/*.cpp toolkit/*.cu)
target_sources(cuda_tests PRIVATE ${sources})
zerort_use_cuda(cuda_tests)
if(CUBLAS_INCLUDE_DIR)
  target_compile_definitions(cuda_tests PRIVATE ZERORT_HAS_CUBLAS)
endif()

# It calls NCCL itself, as a user of world_from_nccl() does.
set(ranks_program "")
if(IS_ABSOLUTE ${NCCL_LIBRARY})
  zerort_add_program(cuda_ranks
    SOURCES toolkit/ranks/main.cpp LIBRARIES zerort_internal ${NCCL_LIBRARY})
  zerort_use_cuda(cuda_ranks)
  set_target_properties(cuda_ranks PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  target_compile_options(cuda_ranks PRIVATE -O0)
  add_dependencies(cuda_tests cuda_ranks)
  set(ranks_program $<TARGET_FILE:cuda_ranks>)
endif()
target_compile_definitions(cuda_tests PRIVATE ZERORT_CUDA_RANKS="${ranks_program}")
