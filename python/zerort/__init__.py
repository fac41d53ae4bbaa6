"""ZeRO sharded training for PyTorch, on a C++ engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._core import CommunicationError, Error, InputError, OutOfMemoryError, StepResult, __version__

if TYPE_CHECKING:
    from ._deepspeed.patch import patch_deepspeed
    from ._trainer import Trainer, backward

__all__ = [
    "CommunicationError",
    "Error",
    "InputError",
    "OutOfMemoryError",
    "StepResult",
    "Trainer",
    "__version__",
    "backward",
    "patch_deepspeed",
]

# These import PyTorch, which the `zerort` command should not wait for.
_HOMES = {"Trainer": "._trainer", "backward": "._trainer", "patch_deepspeed": "._deepspeed.patch"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'zerort' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name], __name__), name)
