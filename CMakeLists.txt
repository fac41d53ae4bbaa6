cmake_minimum_required(VERSION 3.22)
project(zerort VERSION 0.1.0 LANGUAGES CXX
        DESCRIPTION "ZeRO sharded training for C++ training loops")

option(ZERORT_BUILD_EXAMPLES "Build the examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(ZERORT_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(ZERORT_WERROR "Treat compiler warnings as errors" OFF)
set(ZERORT_SANITIZE "" CACHE STRING "A value for -fsanitize=, such as address,undefined")

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

# A layer may include the layers before it.
foreach(layer base device memory comm optimizer runtime)
  zerort_add_layer(${layer})
endforeach()
include(cmake/Mpi.cmake OPTIONAL)
include(cmake/Cuda.cmake OPTIONAL)
zerort_add_libraries()

zerort_add_folders(cli integrations/eigen integrations/torch)
if(ZERORT_BUILD_EXAMPLES)
  zerort_add_folders(examples/* bench)
endif()
if(ZERORT_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
include(cmake/Package.cmake OPTIONAL)
