zerort_add_program(bench_kernels SOURCES main.cpp LIBRARIES zerort_internal)
target_compile_options(bench_kernels PRIVATE -O3)
