zerort_add_tests(safetensors LIBRARIES zerort::zerort)
