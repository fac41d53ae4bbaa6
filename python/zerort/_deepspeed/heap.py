"""PyTorch caches no memory on the CPU, so glibc would map fresh pages for every gradient."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_libc = ctypes.CDLL(None)


def keep_freed_memory() -> None:
    _libc.mallopt(_M_MMAP_MAX, 0)
    _libc.mallopt(_M_TRIM_THRESHOLD, -1)


def release_freed_memory() -> None:
    """For memory that no step will need again, such as the model's initial values."""
    _libc.malloc_trim(0)
