add_library(zerort_eigen INTERFACE)
add_library(zerort::eigen ALIAS zerort_eigen)
set_target_properties(zerort_eigen PROPERTIES EXPORT_NAME eigen)
target_include_directories(zerort_eigen INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(zerort_eigen INTERFACE zerort::zerort Eigen3::Eigen)
