find_package(Catch2 2.13 QUIET)
if(NOT Catch2_FOUND)
  find_package(Catch2 3 REQUIRED)
endif()
include(${Catch2_DIR}/Catch.cmake)

add_library(zerort_test_main STATIC support/main.cpp)
# It is all Catch2's code, and slow to optimise or to sanitize.
target_compile_features(zerort_test_main PUBLIC cxx_std_20)
target_compile_options(zerort_test_main PRIVATE -O0)
target_link_libraries(zerort_test_main PUBLIC Catch2::Catch2)
target_include_directories(zerort_test_main PUBLIC ${PROJECT_SOURCE_DIR})
target_compile_definitions(zerort_test_main PUBLIC
  ZERORT_SOURCE_DIR="${PROJECT_SOURCE_DIR}" ZERORT_BIN_DIR="${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")

# zerort_add_tests(<name> [LIBRARIES <target>...] [PROGRAMS <target>...]) builds the current folder's
# sources as <name>_tests, and gives CTest each of their cases under the label <name>.
function(zerort_add_tests name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "LIBRARIES;PROGRAMS")
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  set(target ${name}_tests)
  zerort_add_program(${target} SOURCES ${sources} LIBRARIES zerort_test_main ${arg_LIBRARIES})
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  # Optimising a test takes longer than running it.
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O0;-ffp-contract=off>")
  if(arg_PROGRAMS)
    add_dependencies(${target} ${arg_PROGRAMS})
  endif()
  catch_discover_tests(${target} TEST_PREFIX "${name}: "
    PROPERTIES LABELS ${name} TIMEOUT 300 SKIP_REGULAR_EXPRESSION "SKIPPED: ")
endfunction()

zerort_add_folders(*)
