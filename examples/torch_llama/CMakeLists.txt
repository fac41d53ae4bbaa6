if(NOT TARGET zerort::torch)
  return()
endif()

# Flags and files, which need none of LibTorch's headers.
zerort_add_example_library(zerort_llama_training training)
target_link_libraries(zerort_llama_training
  PUBLIC zerort_example_lm PRIVATE fmt::fmt nlohmann_json::nlohmann_json)
target_compile_options(zerort_llama_training PRIVATE -Og)

zerort_add_program(torch_llama SOURCES main.cpp LIBRARIES zerort_llama_training zerort::torch)
# The arithmetic is all inside LibTorch, whose headers are slow to optimise.
target_compile_options(torch_llama PRIVATE -O0)
