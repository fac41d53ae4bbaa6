add_library(zerort_example_common STATIC metrics.cpp program.cpp)
zerort_set_options(zerort_example_common)
target_include_directories(zerort_example_common PUBLIC ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(zerort_example_common PUBLIC zerort::zerort PRIVATE CLI11::CLI11)
# It runs once, and optimising CLI11 would take longer than building any example.
target_compile_options(zerort_example_common PRIVATE -O0)

if(ZERORT_HAS_CUDA)
  target_sources(zerort_example_common PRIVATE gpu.cpp)
  target_link_libraries(zerort_example_common PRIVATE CUDA::cudart_static)
else()
  target_sources(zerort_example_common PRIVATE gpu_not_built.cpp)
endif()

# A static library of a folder. It is one translation unit, so that its heavy header is compiled once.
function(zerort_add_example_library target folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_library(${target} STATIC ${sources})
  zerort_set_options(${target})
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# The training loop of the language models, with its data, checkpoints and Hugging Face folders.
zerort_add_example_library(zerort_example_lm lm)
target_link_libraries(zerort_example_lm
  PUBLIC zerort_example_common PRIVATE fmt::fmt nlohmann_json::nlohmann_json)
target_compile_definitions(zerort_example_lm PRIVATE LM_PROJECT_DIR="${PROJECT_SOURCE_DIR}")
target_compile_options(zerort_example_lm PRIVATE -Og)
