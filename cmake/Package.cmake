# What the library exports, what `cmake --install` installs, and what CPack makes of that.
option(ZERORT_INSTALL "Make rules that install zerort" ${PROJECT_IS_TOP_LEVEL})

set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)
target_link_options(zerort PRIVATE "LINKER:--version-script=${exports}")
set_property(TARGET zerort APPEND PROPERTY LINK_DEPENDS ${exports})
add_executable(zerort::cli ALIAS zerort_cli)
if(NOT ZERORT_INSTALL)
  return()
endif()

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/zerort)

set_target_properties(zerort_cli PROPERTIES EXPORT_NAME cli)
# A dependency that lies outside the loader's own folders must still be found.
set_target_properties(zerort zerort_cli PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS zerort zerort_cli EXPORT zerortTargets
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(TARGETS zerort_eigen EXPORT zerortEigenTargets)
install(EXPORT zerortTargets NAMESPACE zerort:: DESTINATION ${package_dir})
install(EXPORT zerortEigenTargets NAMESPACE zerort:: DESTINATION ${package_dir})
install(DIRECTORY include/ integrations/eigen/include/ integrations/torch/include/ TYPE INCLUDE)

# As sources, whether or not this build has LibTorch. TorchAdapter.cmake says why.
install(DIRECTORY integrations/torch/src DESTINATION ${package_dir}/torch)
install(FILES integrations/torch/TorchAdapter.cmake DESTINATION ${package_dir}/torch)

write_basic_package_version_file(zerortConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/zerortConfig.cmake ${PROJECT_BINARY_DIR}/zerortConfigVersion.cmake
        DESTINATION ${package_dir})
install(DIRECTORY configs DESTINATION ${CMAKE_INSTALL_DATADIR}/zerort)
install(DIRECTORY docs/ TYPE DOC)
install(FILES LICENSE TYPE DOC)

# CPack's settings are global, so they are the top project's to make.
if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR DEB TGZ)
  set(CPACK_PACKAGE_CONTACT "The zerort project")
  set(CPACK_PACKAGE_FILE_NAME zerort-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_PACKAGE_DESCRIPTION "The library, its headers and CMake package, and the zerort command.")
  set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
  set(CPACK_STRIP_FILES ON)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SECTION libdevel)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
  set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY >=)
  set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libeigen3-dev, libfabric1")
  include(CPack)
endif()
