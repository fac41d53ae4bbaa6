option(ZERORT_GPT_NATIVE "Build gpt's arithmetic for this machine's vector units" ON)

# What gpt and torch_gpt share: GPT-2's flags, sizes and files.
zerort_add_example_library(zerort_gpt_training training)
target_link_libraries(zerort_gpt_training
  PUBLIC zerort_example_lm PRIVATE fmt::fmt nlohmann_json::nlohmann_json)
target_compile_options(zerort_gpt_training PRIVATE -Og)

zerort_add_example_library(zerort_gpt_model model)
target_link_libraries(zerort_gpt_model PUBLIC zerort_gpt_training PRIVATE zerort::eigen)
# Eigen blocks a product by its number of threads, which would change a gradient's bits.
target_compile_definitions(zerort_gpt_model PRIVATE EIGEN_DONT_PARALLELIZE)
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-march=native ZERORT_HAS_MARCH_NATIVE)
if(ZERORT_GPT_NATIVE AND ZERORT_HAS_MARCH_NATIVE)
  # GCC 12 mistakes the deliberately undefined vectors in its own AVX-512 headers for faults.
  # Clang and clang-tidy know no such warning.
  target_compile_options(zerort_gpt_model PRIVATE
    -march=native -Wno-unknown-warning-option -Wno-maybe-uninitialized -Wno-uninitialized)
endif()

zerort_add_program(gpt SOURCES main.cpp LIBRARIES zerort_gpt_model)
