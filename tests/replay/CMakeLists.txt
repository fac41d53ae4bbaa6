if(TARGET replay)
  zerort_add_tests(replay LIBRARIES zerort::zerort PROGRAMS replay zerort_cli)
endif()
