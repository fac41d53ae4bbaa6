zerort_add_program(replay SOURCES main.cpp trace.cpp LIBRARIES zerort_example_common)
