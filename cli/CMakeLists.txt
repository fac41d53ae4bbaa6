file(GLOB sources CONFIGURE_DEPENDS *.cpp)
zerort_add_program(zerort_cli SOURCES ${sources} LIBRARIES zerort_internal CLI11::CLI11)
set_target_properties(zerort_cli PROPERTIES OUTPUT_NAME zerort)
target_compile_definitions(zerort_cli PRIVATE ZERORT_VERSION="${PROJECT_VERSION}")
# Optimising the argument parser takes longer than all its runs together.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
