"""DeepSpeed's Python API, on zerort's engine. patch.py puts it under that name."""
