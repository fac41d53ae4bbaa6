"""Reads and writes torch.save's format, without running any code that a file names."""

import ctypes
import io
import mmap
import warnings
from pathlib import Path
from typing import Any

import torch

from ._core import InputError

#: Numbers, strings and times, but no type that can hold a Python object.
_NUMPY_TYPE_CODES = "?bBhHiIlLqQefdFDSUMm"
#: Unlike MADV_DONTNEED it never loses values, whatever memory a pickle has put a tensor in.
_MADV_PAGEOUT = 21
_libc = ctypes.CDLL(None)


class Inert:
    """Stands in for a pickled class or function. It keeps the arguments and fields, and no code."""

    arguments: tuple[object, ...]

    def __new__(cls, *arguments: object) -> Any:
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})


def _numpy_globals() -> dict[str, Any]:
    """What its scalars and arrays are pickled as, by numpy 1 and 2."""
    import numpy

    found: dict[str, Any] = {"numpy.dtype": numpy.dtype, "numpy.ndarray": numpy.ndarray}
    for code in _NUMPY_TYPE_CODES:
        kind = type(numpy.dtype(code))
        found[f"numpy.dtypes.{kind.__name__}"] = kind
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        found[f"{module}.scalar"] = numpy.float64(0).__reduce__()[0]
        found[f"{module}._reconstruct"] = numpy.empty(0).__reduce__()[0]
    return found


def load_without_code(source: Path | bytes, *, strict: bool = False) -> Any:
    """An object of an unknown class becomes an Inert, or if `strict` is refused.

    A file is mapped, so its tensors take no memory until they are read.
    """
    mapped = isinstance(source, Path)
    what = source if mapped else "the program's state"

    def opened() -> Path | io.BytesIO:
        return source if isinstance(source, Path) else io.BytesIO(source)

    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(opened())
        allowed = _numpy_globals() if any(name.startswith("numpy.") for name in names) else {}
        unknown = [] if strict else sorted(set(names) - allowed.keys())
        allowed |= {name: type("Inert", (Inert,), {}) for name in unknown}
        with torch.serialization.safe_globals([(each, name) for name, each in allowed.items()]):
            loaded = torch.load(opened(), map_location="cpu", weights_only=True, mmap=mapped)
    except Exception as error:
        raise InputError(f"cannot read {what!s}: {error}") from error
    if foreign := [name for name in unknown if not name.startswith("deepspeed.")]:
        warnings.warn(
            f"{what!s} has objects of {', '.join(foreign)}, which are loaded as plain records; to "
            "trust a class, give it to torch.serialization.add_safe_globals()"
        )
    return loaded


def drop_pages(tensor: torch.Tensor) -> None:
    """Gives back the memory that reading a mapped file's tensor took. It can still be read."""
    storage = tensor.untyped_storage()
    before = storage.data_ptr() % mmap.PAGESIZE
    start, length = storage.data_ptr() - before, storage.nbytes() + before
    _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), _MADV_PAGEOUT)


def loadable_bytes(state: object, *, strict: bool = False) -> bytes:
    """What could not be loaded is refused now, and not at a resume."""
    file = io.BytesIO()
    torch.save(state, file)
    saved = file.getvalue()
    load_without_code(saved, strict=strict)
    return saved
