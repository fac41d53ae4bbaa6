zerort_add_tests(eigen LIBRARIES zerort::eigen)
# Eigen's and Catch2's headers are most of each file.
set_target_properties(eigen_tests PROPERTIES UNITY_BUILD ON)
