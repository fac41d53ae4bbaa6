if(TARGET torch_llama)
  # They run the program, and so need none of LibTorch's headers.
  zerort_add_tests(llama LIBRARIES zerort_llama_training PROGRAMS torch_llama zerort_cli)
  # Catch2's header is most of each file.
  set_target_properties(llama_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()
