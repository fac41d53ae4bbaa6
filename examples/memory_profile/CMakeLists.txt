zerort_add_program(memory_profile SOURCES main.cpp network.cpp LIBRARIES zerort_example_common)
