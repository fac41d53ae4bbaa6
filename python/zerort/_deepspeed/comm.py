"""deepspeed.comm, which is torch.distributed, and get_accelerator()."""

import functools
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._core import InputError
from .._world import world
from .errors import UnsupportedName


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int | None = None,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: object = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    if dist.is_initialized():
        return
    backend = dist_backend or get_accelerator().communication_backend_name()
    if init_method or "MASTER_ADDR" in os.environ:
        if distributed_port is not None:
            os.environ.setdefault("MASTER_PORT", str(distributed_port))
        dist.init_process_group(backend, init_method, timeout, world_size, rank)
    elif world().size() == 1:
        dist.init_process_group(backend, None, timeout, 1, 0, dist.HashStore())
    else:
        raise InputError("torch.distributed cannot reach these ranks; start them with torchrun")


def get_local_rank() -> int:
    return int(os.environ["LOCAL_RANK"])


class Accelerator:
    """The GPU if there is one, and otherwise the CPU."""

    _AS_IN_TORCH = ("current_device", "device_count", "is_available", "set_device", "synchronize")
    _AS_IN_TORCH_CUDA = ("empty_cache", "manual_seed", "manual_seed_all", "memory_allocated")

    def __init__(self) -> None:
        self._kind = "cuda" if torch.cuda.is_available() else "cpu"

    def device_name(self, device_index: object = None) -> str:
        numbered = self._kind == "cuda" and device_index is not None
        return f"cuda:{device_index}" if numbered else self._kind

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def communication_backend_name(self) -> str:
        return "nccl" if self._kind == "cuda" else "gloo"

    def __getattr__(self, name: str) -> Any:
        if name in self._AS_IN_TORCH:
            return getattr(torch.get_device_module(self._kind), name)
        if name in self._AS_IN_TORCH_CUDA:
            return getattr(torch.cuda, name)
        raise UnsupportedName(f"get_accelerator().{name}")


@functools.cache
def get_accelerator() -> Accelerator:
    return Accelerator()


_AS_IN_TORCH_DISTRIBUTED = """ReduceOp all_gather all_gather_into_tensor all_gather_object all_reduce
    all_to_all_single barrier broadcast broadcast_object_list destroy_process_group gather get_rank
    get_world_size is_initialized new_group recv reduce reduce_scatter reduce_scatter_tensor scatter
    send""".split()
MEMBERS = {name: getattr(dist, name) for name in _AS_IN_TORCH_DISTRIBUTED}
MEMBERS |= {"init_distributed": init_distributed, "get_local_rank": get_local_rank}
