# Muon's matrix products. Eigen has no run-time dispatch, so on x86-64 its one source file is
# compiled a second time, for AVX2. The file renames Eigen's namespace, and so must stand alone.
set_source_files_properties(optimizer/cpu/eigen_tile.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# A sanitized build does without: it is not for speed, and Eigen is slow to instrument.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT ZERORT_SANITIZE)
  set(source ${PROJECT_BINARY_DIR}/eigen_tile_avx2.cpp)
  file(CONFIGURE OUTPUT ${source} CONTENT "#include \"optimizer/cpu/eigen_tile.cpp\"\n")
  set_source_files_properties(${source} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
    COMPILE_OPTIONS "-mavx2;-mfma" COMPILE_DEFINITIONS ZERORT_AVX2_TILE)
  target_sources(zerort_optimizer PRIVATE ${source})
  target_compile_definitions(zerort_optimizer PRIVATE ZERORT_HAS_AVX2_TILE)
endif()
