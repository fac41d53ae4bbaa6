if(NOT TARGET zerort::torch)
  return()
endif()

zerort_add_program(torch_gpt SOURCES main.cpp LIBRARIES zerort_gpt_training zerort::torch)
# The arithmetic is all inside LibTorch, whose headers are slow to optimise.
target_compile_options(torch_gpt PRIVATE -O0)
