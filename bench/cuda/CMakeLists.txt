zerort_add_program(bench_cuda SOURCES main.cpp LIBRARIES zerort_internal)
