if(TARGET zerort_gpt_model)
  zerort_add_tests(gpt LIBRARIES zerort_gpt_model PROGRAMS gpt zerort_cli)
  # Catch2's header is most of each file.
  set_target_properties(gpt_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()
