zerort_add_program(bench_step
  SOURCES main.cpp machine.cpp reference.cpp LIBRARIES zerort_bench_common)
zerort_add_program(bench_state SOURCES state.cpp LIBRARIES zerort_bench_common)
# The bandwidth loop must be vectorised, or the floor would be too easy to reach.
target_compile_options(bench_step PRIVATE -O3)
