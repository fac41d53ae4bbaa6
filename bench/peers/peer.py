"""One rank of bench_step's work, on DeepSpeed, FSDP2 or zerort. The scripts beside it start it."""

import argparse
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from footprint import proportional_set_size

PERIOD = 8192
INITIAL = -1
Shape = tuple[int, ...]
# Runs a step from the number of its first micro-batch, and returns the gradient's norm.
Step = Callable[[int], float]

# Two periods, so that any rotation is contiguous.
TABLE = torch.randint(-127, 128, (PERIOD,), generator=torch.Generator().manual_seed(1))
TABLE = (TABLE / 4096).to(torch.bfloat16).repeat(2)


def gpt2_units(layers: int, width: int) -> list[list[Shape]]:
    norm: list[Shape] = [(width,), (width,)]

    def linear(inputs: int, outputs: int) -> list[Shape]:
        return [(inputs * width, outputs * width), (outputs * width,)]

    layer = norm + linear(1, 3) + linear(1, 1) + norm + linear(1, 4) + linear(4, 1)
    return [[(50257, width), (1024, width)], *[layer] * layers, norm]


def period_of(tensor: int, micro_batch: int) -> torch.Tensor:
    start = (tensor * 37 + (micro_batch + 1) * 101) * 32 % PERIOD
    return TABLE[start : start + PERIOD]


def repeated(period: torch.Tensor, shape: Shape) -> torch.Tensor:
    flat = torch.empty(math.prod(shape), dtype=period.dtype)
    whole, rest = divmod(flat.numel(), PERIOD)
    flat[: whole * PERIOD].view(whole, PERIOD).copy_(period)
    flat[whole * PERIOD :].copy_(period[:rest])
    return flat.view(shape)


class Use(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """Does no arithmetic, and gives the weight a gradient from the table."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, tensor: int, k: int) -> Any:
        ctx.period, ctx.shape = period_of(tensor, k), tuple(weight.shape)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return gradients[0], repeated(ctx.period, ctx.shape), None, None


class Unit(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, shapes: list[Shape], first: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.tensors = range(first, first + len(shapes))
        for tensor, shape in zip(self.tensors, shapes, strict=True):
            values = repeated(period_of(tensor, INITIAL).to(dtype), shape)
            self.register_parameter(f"t{tensor}", torch.nn.Parameter(values))

    def forward(self, x: torch.Tensor, k: int) -> torch.Tensor:
        use: Any = Use
        for tensor in self.tensors:
            x = use.apply(x, getattr(self, f"t{tensor}"), tensor, k)
        return x


class Network(torch.nn.Module):  # type: ignore[misc, unused-ignore]
    def __init__(self, units: Iterator[Any]) -> None:
        super().__init__()
        self.units = torch.nn.ModuleList(units)

    def forward(self, k: int) -> torch.Tensor:
        x = torch.zeros((), dtype=torch.bfloat16, requires_grad=True)
        for unit in self.units:
            x = unit(x, k)
        return x


def make_units(shapes: list[list[Shape]], dtype: torch.dtype) -> Iterator[Unit]:
    for index, unit in enumerate(shapes):
        yield Unit(unit, sum(map(len, shapes[:index])), dtype)


def fused_adamw(network: Network, config: dict[str, Any]) -> torch.optim.AdamW:
    return torch.optim.AdamW(network.parameters(), **config["optimizer"]["params"], fused=True)


def own_micro_batches(first: int, config: dict[str, Any]) -> range:
    ranks = dist.get_world_size()
    end = first + ranks * config["gradient_accumulation_steps"]
    return range(first + dist.get_rank(), end, ranks)


def on_deepspeed(
    shapes: list[list[Shape]], config: dict[str, Any], stage: int, size: int, group: int
) -> Step:
    import deepspeed

    zero = config["zero_optimization"] | {"stage": stage, "reduce_bucket_size": size}
    if stage == 3:
        zero |= {"stage3_prefetch_bucket_size": size, "sub_group_size": size}
        zero |= {"zero_hpz_partition_size": group or 1}
    else:
        zero |= {"allgather_bucket_size": size}
    network = Network(make_units(shapes, torch.bfloat16))
    # Under offload, DeepSpeed makes its own optimizer for the CPU from the config.
    own = "offload_optimizer" in zero
    settings = {key: value for key, value in config.items() if key != "optimizer" or own}
    engine, *_ = deepspeed.initialize(
        model=network,
        optimizer=None if own else fused_adamw(network, config),
        model_parameters=network.parameters() if own else None,
        config=settings | {"zero_optimization": zero},
    )

    def step(first: int) -> float:
        for k in own_micro_batches(first, config):
            engine.backward(engine(k))
            engine.step()
        return float(engine.get_global_grad_norm())

    return step


def on_fsdp2(shapes: list[list[Shape]], config: dict[str, Any], stage: int, group: int) -> Step:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    reshard = stage == 3
    ranks = dist.get_world_size()
    axes = {"replicate": ranks // group, "shard": group} if group else {"shard": ranks}
    options: dict[str, Any] = {
        "mesh": init_device_mesh("cpu", tuple(axes.values()), mesh_dim_names=tuple(axes)),
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16),
        "reshard_after_forward": reshard,
    }
    units = (fully_shard(unit, **options) for unit in make_units(shapes, torch.float32))
    network: Any = fully_shard(Network(units), **options)
    optimizer = fused_adamw(network, config)

    def step(first: int) -> float:
        micro_batches = own_micro_batches(first, config)
        for k in micro_batches:
            network.set_reshard_after_backward(reshard or k == micro_batches[-1])
            network.set_requires_gradient_sync(stage > 1 or k == micro_batches[-1])
            if group:
                network.set_requires_all_reduce(k == micro_batches[-1])
            network(k).backward()
        norm: Any = torch.nn.utils.clip_grad_norm_(
            network.parameters(), config["gradient_clipping"], foreach=True
        )
        optimizer.step()
        optimizer.zero_grad()
        return float(norm.full_tensor())

    return step


def expected_norm(shapes: list[list[Shape]], micro_batches: range) -> float:
    """Of the gradient summed over a rank's micro-batches and averaged over the ranks.

    The table takes no notice of the loss's scale, so no peer divides by the accumulation.
    """
    squares = 0.0
    for tensor, shape in enumerate(shape for unit in shapes for shape in unit):
        total = torch.stack([period_of(tensor, k).double() for k in micro_batches]).sum(0)
        whole, rest = divmod(math.prod(shape), PERIOD)
        squares += float(whole * total.square().sum() + total[:rest].square().sum())
    return math.sqrt(squares) / int(dist.get_world_size())


def say(line: str) -> None:
    """In one write, since the ranks share a pipe."""
    os.write(sys.stdout.fileno(), f"\n{line}\n".encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["deepspeed", "fsdp2", "zerort"])
    for name in ("--config", "--folder"):
        parser.add_argument(name, type=Path, required=True)
    for name in ("--stage", "--bucket", "--layers", "--width", "--steps"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--group", type=int, default=0, help="ranks for hpZ, or the hybrid mode")
    options = parser.parse_args()
    config = json.loads(options.config.read_text())
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    os.environ.setdefault("LOCAL_RANK", str(rank % (options.group or ranks)))

    if options.library == "zerort":
        __import__("zerort").patch_deepspeed()
    elif options.library == "deepspeed":
        # Only inference uses this extension, and starting would compile it.
        __import__("deepspeed").ops.__compatible_ops__["deepspeed_shm_comm"] = False
    else:
        __import__("torch.distributed.fsdp")
    torch.optim.AdamW([torch.nn.Parameter(torch.zeros(1))])  # The first imports a good deal more.
    store = (options.folder / "store").as_uri()
    dist.init_process_group("gloo", store, timedelta(minutes=5), ranks, rank)
    dist.barrier()
    say(f"baseline {os.getpid()} {proportional_set_size(os.getpid())}")
    dist.barrier()

    shapes = gpt2_units(options.layers, options.width)
    if options.library != "fsdp2":
        step = on_deepspeed(shapes, config, options.stage, options.bucket, options.group)
    else:
        step = on_fsdp2(shapes, config, options.stage, options.group)

    seconds = []
    batch = ranks * config["gradient_accumulation_steps"]
    for first in range(0, options.steps * batch, batch):
        dist.barrier()
        start = time.perf_counter()
        norm = step(first)
        dist.barrier()
        seconds.append(time.perf_counter() - start)
        expected = expected_norm(shapes, range(first, first + batch))
        if not math.isclose(norm, expected, rel_tol=0.05):
            raise RuntimeError(f"the gradient's norm is {norm}, and should be {expected}")

    if rank == 0:
        (options.folder / "seconds").write_text(str(min(seconds)))
        say("watch")
    step(options.steps * batch)
    if rank == 0:
        say("done")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
