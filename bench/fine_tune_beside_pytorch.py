#!/usr/bin/env python3
"""Times torch_gpt on two CPU ranks beside plain PyTorch in one process, and takes their memory.

Both get the same weights, batches and optimizer. torch_gpt trains in BF16 with no variable set.
PyTorch has all the cores, BF16 autocast, its fused AdamW and GELU, and runs with each of two
settings of malloc. The runs take turns, since a machine's speed drifts.
Needs: pip install torch transformers psutil
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from threading import Event, Thread

import psutil
import torch
from gpt_runs import (
    PLAIN,
    ROOT,
    example_losses,
    load_model,
    micro_batch,
    next_token_loss,
    parameter_groups,
)
from safetensors.torch import load_file

CONFIG = ROOT / "bench" / "fine_tune.json"
TOLERANCE = 0.02
WARM_STEPS = 2
# Freed memory stays in the process, as it does in torch_gpt.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}

Job = Callable[[int], Iterator[float]]  # Yields the loss of each of that many steps as it ends.


def train_in_pytorch(folder: Path, context: int, steps: int) -> None:
    config = json.loads(CONFIG.read_text())
    model = load_model(folder, fused_gelu=True).train()
    tokens = load_file(folder / "tokens.safetensors")["tokens"]
    settings = config["optimizer"]["params"]
    optimizer = torch.optim.AdamW(parameter_groups(model), **settings, fused=True)
    for step in range(steps):
        with torch.autocast("cpu", torch.bfloat16):
            batch = micro_batch(tokens, step, config["train_batch_size"], context)
            loss = next_token_loss(model, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config["gradient_clipping"])
        optimizer.step()
        optimizer.zero_grad()
        print(loss.item(), flush=True)


def pytorch_job(folder: Path, context: int, malloc: dict[str, str], steps: int) -> Iterator[float]:
    command = [sys.executable, __file__, str(folder), "--pytorch-only"]
    command += [f"--contexts={context}", f"--steps={steps}"]
    with subprocess.Popen(command, env=PLAIN | malloc, stdout=subprocess.PIPE, text=True) as job:
        yield from map(float, job.stdout or ())
    if job.returncode != 0:
        sys.exit("PyTorch's run failed")


def torch_gpt_job(programs: Path, folder: Path, context: int, steps: int) -> Iterator[float]:
    flags = {
        "--config": CONFIG,
        "--model": folder,
        "--tokens": folder / "tokens.safetensors",
        "--context": context,
        "--steps": steps,
        "--set": "bf16.enabled=true",
    }
    return example_losses(programs / "torch_gpt", flags)


def timed(job: Job, steps: int) -> tuple[list[float], list[float]]:
    """The losses, and the seconds of each step but the first few."""
    losses, ends = zip(*((loss, time.perf_counter()) for loss in job(steps)), strict=True)
    return list(losses), [end - start for start, end in pairwise(ends[WARM_STEPS - 1 :])]


def peak_mebibytes(job: Job) -> float:
    """Of all of the job's processes, with each shared page divided among its users.

    Sampling slows a process down, so this is a run of its own.
    """
    sums = [0]
    done = Event()

    def sample() -> None:
        while not done.wait(0.005):
            with suppress(psutil.Error):
                children = psutil.Process().children(recursive=True)
                sums.append(sum(child.memory_full_info().pss for child in children))

    Thread(target=sample, daemon=True).start()
    for step, _ in enumerate(job(WARM_STEPS + 1)):
        if step == WARM_STEPS - 1:  # A rank that leaves hands its share of a page to the other.
            done.set()
    return max(sums) / 2**20


def compare(args: argparse.Namespace, context: int) -> None:
    jobs: dict[str, Job] = {
        "torch_gpt": partial(torch_gpt_job, args.bin, args.model, context),
        "PyTorch": partial(pytorch_job, args.model, context, {}),
        "PyTorch, keeping memory": partial(pytorch_job, args.model, context, KEEP_MEMORY),
    }
    losses: dict[str, list[float]] = {}
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(args.turns):
        for name, job in jobs.items():
            losses[name], taken = timed(job, args.steps)
            seconds[name] += taken

    print(
        f"{f'{context} tokens a sequence':26}{'seconds':>9}{'MiB':>7}{'last loss':>11}  time ratio"
    )
    medians = {name: statistics.median(taken) for name, taken in seconds.items()}
    for name, job in jobs.items():
        figures = f"{medians[name]:9.3f}{peak_mebibytes(job):7.0f}{losses[name][-1]:11.4f}"
        print(f"{name:26}{figures}{medians[name] / medians['torch_gpt']:12.2f}", flush=True)
    pairs = zip(losses["torch_gpt"], losses["PyTorch"], strict=True)
    if not all(abs(our / their - 1) <= TOLERANCE for our, their in pairs):
        sys.exit(f"The losses are over {TOLERANCE:.0%} apart")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GPT-2's folder, with tokens.safetensors")
    parser.add_argument("--bin", type=Path, default=ROOT / "build" / "bin")
    parser.add_argument("--contexts", type=int, nargs="+", default=[32, 256])
    parser.add_argument("--steps", type=int, default=10, help="in each run")
    parser.add_argument("--turns", type=int, default=2, help="runs of each")
    parser.add_argument("--pytorch-only", action="store_true", help="and print each loss")
    args = parser.parse_args()
    if args.pytorch_only:
        train_in_pytorch(args.model, args.contexts[0], args.steps)
        return
    for needed in (args.model / "tokens.safetensors", args.bin / "torch_gpt"):
        if not needed.exists():
            parser.error(f"there is no {needed}")
    if args.steps <= WARM_STEPS or args.turns < 1:
        parser.error(
            f"--turns must be 1 or more, and --steps over {WARM_STEPS}, which are not timed"
        )
    for context in args.contexts:
        compare(args, context)


if __name__ == "__main__":
    main()
