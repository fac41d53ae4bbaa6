zerort_add_folders(*)
