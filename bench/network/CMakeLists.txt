if(ZERORT_HAS_MPI AND ZERORT_HAS_LIBFABRIC)
  zerort_add_program(bench_network SOURCES main.cpp LIBRARIES zerort::zerort fmt::fmt MPI::MPI_CXX)
endif()
