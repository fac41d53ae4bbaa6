# Compiles the code in docs/embedding.md. A block that follows "<!-- compiled as NAME -->" becomes
# the file guide/NAME.
set(page ${PROJECT_SOURCE_DIR}/docs/embedding.md)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page})
file(READ ${page} text)
foreach(name eigen_loop.hpp cuda_loop.cu torch_loop.hpp)
  if(NOT text MATCHES "<!-- compiled as ${name} -->\n```cpp\n([^`]*)```")
    message(FATAL_ERROR "${page} has no code that is compiled as ${name}")
  endif()
  file(CONFIGURE OUTPUT guide/${name} CONTENT "@CMAKE_MATCH_1@" @ONLY)
endforeach()
add_library(zerort_guide INTERFACE)
target_include_directories(zerort_guide INTERFACE ${CMAKE_CURRENT_BINARY_DIR})

zerort_add_tests(guide LIBRARIES zerort_guide zerort::eigen)

if(ZERORT_HAS_CUDA)
  add_library(zerort_guide_cuda OBJECT ${CMAKE_CURRENT_BINARY_DIR}/guide/cuda_loop.cu)
  zerort_use_cuda(zerort_guide_cuda)
  target_link_libraries(zerort_guide_cuda PRIVATE zerort::zerort)
endif()
