# The library's own dependencies. None of them shows in its public headers.
find_package(Threads REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(hwy REQUIRED)
find_package(fmt REQUIRED)
find_package(spdlog REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(Eigen3 REQUIRED NO_MODULE)
find_package(CLI11 REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)
find_path(URING_INCLUDE_DIR liburing.h REQUIRED)
find_library(URING_LIBRARY uring REQUIRED)

add_library(zerort_dependencies INTERFACE)
target_include_directories(zerort_dependencies SYSTEM INTERFACE
  ${XXHASH_INCLUDE_DIR} ${URING_INCLUDE_DIR})
target_link_libraries(zerort_dependencies INTERFACE
  Threads::Threads OpenMP::OpenMP_CXX hwy::hwy fmt::fmt spdlog::spdlog
  nlohmann_json::nlohmann_json Eigen3::Eigen ${XXHASH_LIBRARY} ${URING_LIBRARY})
# Vectors whose size is known only at run time cannot be members of a class; Arm uses NEON.
target_compile_definitions(zerort_dependencies INTERFACE
  "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
