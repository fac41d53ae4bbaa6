"""PyTorch's types and Python's configs, as the extension takes them."""

import json
from collections.abc import Mapping
from os import PathLike
from typing import Any, TypeAlias

import torch
from torch.utils.dlpack import to_dlpack

from ._core import Config, DType, InputError

Path: TypeAlias = str | PathLike[str]
ConfigSource: TypeAlias = Path | Mapping[str, Any]

_ENGINE_TYPES = {getattr(torch, each.name): each for each in DType}


def config_from(source: ConfigSource) -> Config:
    if isinstance(source, Mapping):
        return Config.parse(json.dumps(dict(source), indent=1))
    return Config.load(source)


def engine_type(dtype: torch.dtype, of: str) -> DType:
    if dtype not in _ENGINE_TYPES:
        raise InputError(f"{of} is {dtype}; it must be one of {', '.join(DType.__members__)}")
    return _ENGINE_TYPES[dtype]


def torch_type(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def array(tensor: torch.Tensor) -> Any:
    """A contiguous tensor's memory. A type that the engine lacks, such as bool, goes as bytes."""
    tensor = tensor.detach()
    if tensor.dtype not in _ENGINE_TYPES and tensor.dtype != torch.float64:
        tensor = (tensor if tensor.itemsize == 1 else tensor.view(-1)).view(torch.uint8)
    return to_dlpack(tensor)


def current_stream(device: torch.device) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream) if device.type == "cuda" else 0
