"""The job's ranks, which a process joins once."""

import functools
import itertools
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist

from . import _core
from ._interop import array


@functools.cache
def world() -> _core.World:
    """Collective the first time."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _core.end_waits_on_interrupt()
    joined = _join()
    # PyTorch would give each rank all of the host's cores.
    if "MKL_NUM_THREADS" not in os.environ and joined.threads() < torch.get_num_threads():
        torch.set_num_threads(joined.threads())
    return joined


def _join() -> _core.World:
    if not dist.is_initialized():
        return _core.World.from_environment()
    store = dist.distributed_c10d._get_default_store()
    rank, size = dist.get_rank(), dist.get_world_size()
    rounds = itertools.count()

    def all_gather(mine: bytes) -> bytes:
        # torchrun's store outlives a restart.
        prefix = f"zerort/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{next(rounds)}"
        store.set(f"{prefix}/{rank}", mine)  # type: ignore[arg-type]
        return b"".join(store.get(f"{prefix}/{each}") for each in range(size))

    joined = _core.World.from_callback(rank, size, all_gather)
    joined.barrier()  # The store may be rank 0's, and go when this returns.
    return joined


def broadcast(tensor: torch.Tensor, root: int) -> None:
    """Collective. In place, by way of the host, since only starting and editing need it."""
    values = tensor.detach().cpu().contiguous()
    world().broadcast(array(values), root)
    if values.data_ptr() != tensor.data_ptr():
        tensor.data.copy_(values)


@contextmanager
def together(action: str) -> Iterator[None]:
    """Collective. An exception that leaves the block on one rank becomes an error on all."""
    failed = torch.zeros(world().size(), dtype=torch.int32, device="cpu")
    try:
        yield
    except Exception:
        failed[world().rank()] = 1
        world().all_reduce(array(failed))
        raise
    world().all_reduce(array(failed))
    if failed.any():
        raise _core.InputError(f"{action} failed on rank {int(failed.argmax())}")
