#!/usr/bin/env python3
"""Fine-tunes a GPT-2 with torch_gpt and with DeepSpeed, on two CPU ranks, and plots both losses.

Both get the same weights, batches and config. It also compares their speed: torch_gpt's with no
variable set, and DeepSpeed's with the better of its default and its tuned settings. It fails if,
from the same masters, a step's losses differ by over 2%.
Needs: pip install torch transformers deepspeed matplotlib
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from gpt_runs import (
    PLAIN,
    RANKS,
    ROOT,
    copy_in_bf16,
    example_losses,
    join_ranks,
    load_model,
    micro_batch,
    next_token_loss,
    start_deepspeed,
)
from matplotlib.figure import Figure
from safetensors.torch import load_file

TOLERANCE = 0.02
DEEPSPEED_SETTINGS = {
    "default": {"OMP_NUM_THREADS": "1"},  # As torchrun sets it.
    # Freed memory stays in the process, which spares it the page faults of its temporaries.
    "tuned": {
        "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // RANKS)),
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    },
}


@dataclass
class Run:
    losses: list[float]
    ends: list[float]  # When each step ended, in seconds.

    def step_seconds(self) -> float:
        """The median, without the first step."""
        return statistics.median(end - start for start, end in pairwise(self.ends))


def deepspeed_rank(rank: int, args: argparse.Namespace, work: Path) -> None:
    join_ranks(rank, RANKS, work)
    config = json.loads(args.config.read_text()) | {"bf16": {"enabled": args.bf16}}
    engine = start_deepspeed(load_model(args.model, args.fused_gelu), config)
    tokens = load_file(args.model / "tokens.safetensors")["tokens"]
    rounds = engine.gradient_accumulation_steps()
    size = engine.train_micro_batch_size_per_gpu()
    losses = torch.zeros(args.steps, dtype=torch.float64)
    ends = [0.0] * args.steps
    for turn in range(args.steps * rounds):
        batch = micro_batch(tokens, turn * RANKS + rank, size, args.context)
        loss = next_token_loss(engine, batch)
        losses[turn // rounds] += loss.item() / (rounds * RANKS)
        engine.backward(loss)
        engine.step()
        ends[turn // rounds] = time.perf_counter()
    torch.distributed.all_reduce(losses)
    if rank == 0:
        (work / "deepspeed.json").write_text(json.dumps([losses.tolist(), ends]))
    torch.distributed.destroy_process_group()


def run_deepspeed(args: argparse.Namespace, settings: dict[str, str]) -> Run:
    processes: Any = torch.multiprocessing
    os.environ.clear()
    os.environ.update(PLAIN | settings)  # For the ranks, which inherit it.
    with tempfile.TemporaryDirectory() as work:
        processes.spawn(deepspeed_rank, (args, Path(work)), nprocs=RANKS)
        return Run(*json.loads(Path(work, "deepspeed.json").read_text()))


def run_torch_gpt(args: argparse.Namespace, model: Path, bf16: bool) -> Run:
    flags = {
        "--config": args.config,
        "--model": model,
        "--tokens": args.model / "tokens.safetensors",
        "--context": args.context,
        "--steps": args.steps,
        "--set": f"bf16.enabled={json.dumps(bf16)}",
    }
    run = Run([], [])
    for loss in example_losses(args.bin / "torch_gpt", flags):
        run.ends.append(time.perf_counter())
        run.losses.append(loss)
    return run


def gaps_between(run: Run, reference: Run) -> list[float]:
    return [abs(one / other - 1) for one, other in zip(run.losses, reference.losses, strict=True)]


def explain_bf16(args: argparse.Namespace, ours: Run, theirs: Run) -> Run:
    """DeepSpeed makes its masters from weights that it has rounded. This shows what that does.

    Returns torch_gpt's run from those same masters.
    """
    fp32 = run_torch_gpt(args, args.model, bf16=False)
    with tempfile.TemporaryDirectory() as folder:
        copy_in_bf16(args.model, Path(folder))
        rounded = run_torch_gpt(args, Path(folder), bf16=True)
    print(f"{'furthest from':32}{'DeepSpeed':>10}{'FP32':>10}")
    runs = {"torch_gpt": ours, "torch_gpt, from rounded weights": rounded, "DeepSpeed": theirs}
    for name, run in runs.items():
        print(
            f"{name:32}{max(gaps_between(run, theirs)):10.3%}{max(gaps_between(run, fp32)):10.3%}"
        )
    return rounded


def plot(ours: list[float], theirs: list[float], title: str, file: Path) -> None:
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    steps = range(1, len(ours) + 1)
    axes.plot(steps, theirs, "o-", label="DeepSpeed", markerfacecolor="none", markersize=8)
    axes.plot(steps, ours, ".--", label="torch_gpt")
    axes.set(xlabel="step", ylabel="loss", title=title)
    axes.locator_params(axis="x", integer=True)
    axes.legend()
    figure.savefig(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder that scripts/prepare_gpt2.py made")
    parser.add_argument("--bin", type=Path, default=ROOT / "build" / "bin")
    parser.add_argument("--config", type=Path, default=ROOT / "bench" / "fine_tune.json")
    parser.add_argument(
        "--bf16", action="store_true", help="and not FP32, whatever the config says"
    )
    parser.add_argument(
        "--fused-gelu",
        action="store_true",
        help="gives transformers' model PyTorch's GELU kernel, which torch_gpt calls",
    )
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--context", type=int, default=32)
    parser.add_argument("--plot", type=Path, default=Path("fine-tune.png"))
    args = parser.parse_args()
    for needed in (args.model / "tokens.safetensors", args.bin / "torch_gpt", args.config):
        if not needed.exists():
            parser.error(f"there is no {needed}")
    if args.steps < 2:
        parser.error("--steps must be at least 2, since the first is not timed")
    if json.loads(args.config.read_text()).get("optimizer", {}).get("type") != "AdamW":
        parser.error(f"the optimizer of {args.config} must be AdamW")

    ours = run_torch_gpt(args, args.model, args.bf16)
    runs = {name: run_deepspeed(args, settings) for name, settings in DEEPSPEED_SETTINGS.items()}
    theirs = min(runs.values(), key=Run.step_seconds)
    plot(ours.losses, theirs.losses, f"{args.model.resolve().name} on {RANKS} ranks", args.plot)

    gaps = gaps_between(ours, theirs)
    print("step  torch_gpt  DeepSpeed  difference")
    for step, (our, their, gap) in enumerate(zip(ours.losses, theirs.losses, gaps, strict=True), 1):
        print(f"{step:4}  {our:9.4f}  {their:9.4f}  {gap:10.3%}")
    print(f"At most {max(gaps):.3%} apart. The curves are in {args.plot}.")
    if args.bf16:
        gaps = gaps_between(explain_bf16(args, ours, theirs), theirs)
    for name, run in runs.items():
        print(f"DeepSpeed's step with its {name} settings: {run.step_seconds():.3f} s")
    our, their = ours.step_seconds(), theirs.step_seconds()
    print(f"A step takes {our:.3f} s, and {their:.3f} s in DeepSpeed: {their / our:.2f}x.")
    if not all(gap <= TOLERANCE for gap in gaps):
        sys.exit(
            f"From the same masters, the losses are {max(gaps):.3%} apart: over {TOLERANCE:.0%}"
        )


if __name__ == "__main__":
    main()
