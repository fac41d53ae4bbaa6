zerort_add_tests(cli LIBRARIES zerort_internal PROGRAMS zerort_cli)
