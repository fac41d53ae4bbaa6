if(NOT TARGET zerort::torch)
  return()
endif()

if(TARGET torch_gpt)
  set(programs torch_gpt gpt zerort_cli)
endif()
zerort_add_tests(torch LIBRARIES zerort_guide zerort::torch PROGRAMS ${programs})
# One translation unit, so that LibTorch's headers are compiled once.
set_target_properties(torch_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
