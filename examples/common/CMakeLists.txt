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
