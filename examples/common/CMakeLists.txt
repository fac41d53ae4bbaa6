add_library(zerort_example_common STATIC metrics.cpp program.cpp)
zerort_set_options(zerort_example_common)
target_include_directories(zerort_example_common PUBLIC ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(zerort_example_common PUBLIC zerort::zerort PRIVATE CLI11::CLI11)
# It runs once, and optimising CLI11 would take longer than building any example.
target_compile_options(zerort_example_common PRIVATE -O0)
