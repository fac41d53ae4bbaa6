zerort_add_program(collectives SOURCES main.cpp LIBRARIES zerort::zerort)
