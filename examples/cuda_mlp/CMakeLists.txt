if(ZERORT_HAS_CUDA AND TARGET CUDA::cublas AND CUBLAS_INCLUDE_DIR)
  zerort_add_program(cuda_mlp SOURCES main.cpp ops.cu LIBRARIES zerort_example_common CUDA::cublas)
  zerort_use_cuda(cuda_mlp)
endif()
