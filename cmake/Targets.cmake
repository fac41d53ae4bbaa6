# How the project's targets are made.

# The warnings and sanitizers that every target of ours is built with.
function(zerort_set_options target)
  target_compile_features(${target} PRIVATE cxx_std_20)
  set(options -Wall -Wextra -Wpedantic -Wshadow -Wno-missing-field-initializers)
  if(ZERORT_WERROR)
    list(APPEND options -Werror)
  endif()
  if(ZERORT_SANITIZE)
    list(APPEND options -fsanitize=${ZERORT_SANITIZE} -fno-sanitize-recover=all)
    target_link_options(${target} PRIVATE -fsanitize=${ZERORT_SANITIZE})
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:${options}>")
endfunction()

# The object library zerort_<layer>, from the folder's sources. Those under cuda/, mpi/ and
# libfabric/ are left to the file of that name, which adds them or a stand-in that says "not built".
function(zerort_add_layer layer)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${layer}/*.cpp)
  list(FILTER sources EXCLUDE REGEX "/(cuda|mpi|libfabric)/")
  set(target zerort_${layer})
  add_library(${target} OBJECT ${sources})
  zerort_set_options(${target})
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(${target} PRIVATE zerort_dependencies)
  # The same bits on every instruction set: no fused multiply-add, whatever flags a parent sets.
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-fno-fast-math;-ffp-contract=off>")
  # Highway includes a *_simd.cpp once for each instruction set, so it must stand alone.
  list(FILTER sources INCLUDE REGEX "_simd\\.cpp$")
  set_source_files_properties(${sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  set_property(GLOBAL APPEND PROPERTY ZERORT_OBJECTS $<TARGET_OBJECTS:${target}>)
endfunction()

# zerort::zerort exports the public API. zerort_internal is the same code with every layer in reach,
# for the command, the tests and the kernels' benchmarks.
function(zerort_add_libraries)
  get_property(objects GLOBAL PROPERTY ZERORT_OBJECTS)

  add_library(zerort SHARED ${objects})
  add_library(zerort::zerort ALIAS zerort)
  zerort_set_options(zerort)
  set_target_properties(zerort PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
  target_compile_features(zerort PUBLIC cxx_std_20)
  target_include_directories(zerort PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(zerort PRIVATE zerort_dependencies)

  add_library(zerort_internal STATIC ${objects})
  target_include_directories(zerort_internal PUBLIC
    ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(zerort_internal PUBLIC zerort_dependencies)
endfunction()

# zerort_add_program(<name> SOURCES <file>... [LIBRARIES <target>...]) builds bin/<name>.
function(zerort_add_program name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  zerort_set_options(${name})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES})
endfunction()

# Adds each folder that matches a pattern and has a CMakeLists.txt.
function(zerort_add_folders)
  foreach(pattern ${ARGN})
    file(GLOB lists CONFIGURE_DEPENDS ${pattern}/CMakeLists.txt)
    foreach(list ${lists})
      get_filename_component(folder ${list} DIRECTORY)
      add_subdirectory(${folder})
    endforeach()
  endforeach()
endfunction()
