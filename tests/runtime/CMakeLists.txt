zerort_add_tests(runtime LIBRARIES zerort_simulated_gpu)

foreach(device simulated simulated-offload cpu-disk simulated-disk)
  add_test(NAME "runtime: all of it with ${device}" COMMAND runtime_tests "~[cpu]")
  set_tests_properties("runtime: all of it with ${device}" PROPERTIES
    LABELS runtime TIMEOUT 600 ENVIRONMENT ZERORT_TEST_DEVICE=${device})
endforeach()
