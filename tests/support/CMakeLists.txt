add_library(zerort_simulated_gpu STATIC
  simulated_backend.cpp simulated_gpu.cpp simulated_hosts.cpp simulated_links.cpp simulation.cpp)
zerort_set_options(zerort_simulated_gpu)
target_compile_options(zerort_simulated_gpu PRIVATE -O1 -ffp-contract=off)
target_link_libraries(zerort_simulated_gpu PUBLIC zerort_internal)
