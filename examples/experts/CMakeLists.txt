zerort_add_program(experts SOURCES main.cpp LIBRARIES zerort_example_common)
