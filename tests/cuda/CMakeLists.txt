zerort_add_tests(cuda LIBRARIES zerort_simulated_gpu)
if(ZERORT_HAS_CUDA)
  # These need CUDA's or NCCL's headers.
  file(GLOB sources CONFIGURE_DEPENDS toolkit/*.cpp toolkit/*.cu)
  target_sources(cuda_tests PRIVATE ${sources})
  zerort_use_cuda(cuda_tests)
endif()
