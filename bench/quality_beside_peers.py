#!/usr/bin/env python3
"""Compares the losses that compact state, DeepSpeed's BF16 state and torchao's 8-bit AdamW reach.

Each trains gpt's model from scratch with three seeds, and fine-tunes a GPT-2. It prints a table and
draws a picture. It fails if a held-out loss with compact state is over 1% from full precision's.
Needs: pip install torch transformers deepspeed torchao matplotlib
"""

import argparse
import json
import sys
import time
from dataclasses import asdict
from fnmatch import fnmatch
from itertools import product
from math import isclose
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from gpt_runs import ROOT, join_ranks
from quality.report import LABELS, TOLERANCE, Comparison, draw, table
from quality.tasks import FINE_TUNING, FROM_SCRATCH, fine_tuning, from_scratch
from quality.trainers import Run, with_deepspeed, with_torchao, with_zerort

TASKS = {f"scratch{seed}": (FROM_SCRATCH, seed) for seed in range(3)} | {"tune": (FINE_TUNING, 0)}


def train(args: argparse.Namespace, name: str, trainer: str, work: Path) -> Run:
    recipe, seed = TASKS[name]
    gpt = args.bin / "gpt"
    if recipe == FROM_SCRATCH:
        task = from_scratch(gpt, args.text, seed, work)
    else:
        task = fine_tuning(args.model, seed, work)
    if trainer == "deepspeed":
        return with_deepspeed(task)
    if trainer == "torchao":
        return with_torchao(task)
    return with_zerort(task, gpt, trainer, work)


def run_chosen(args: argparse.Namespace) -> None:
    with TemporaryDirectory() as meeting:
        join_ranks(0, 1, Path(meeting))
        for name, trainer in product(TASKS, LABELS):
            if not any(fnmatch(f"{name}-{trainer}", pattern) for pattern in args.only):
                continue
            start = time.perf_counter()
            with TemporaryDirectory() as work:
                run = train(args, name, trainer, Path(work))
            (args.out / f"{name}-{trainer}.json").write_text(json.dumps(asdict(run)))
            print(f"{name}-{trainer}: {run.held_out:.4f}, in {time.perf_counter() - start:.0f} s")
        torch.distributed.destroy_process_group()


def read_comparison(out: Path, name: str) -> Comparison:
    runs = {}
    for trainer in LABELS:
        file = out / f"{name}-{trainer}.json"
        if not file.exists():
            sys.exit(f"There is no table yet, since {file.stem} has not run.")
        runs[trainer] = Run(**json.loads(file.read_text()))
        if not isclose(runs[trainer].losses[0], runs["full"].losses[0], rel_tol=1e-5):
            sys.exit(f"{file.stem} did not start from the weights and the batch of {name}-full.")
    recipe, seed = TASKS[name]
    return Comparison(recipe, seed, runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="the text to train on from scratch")
    parser.add_argument("model", type=Path, help="a folder that scripts/prepare_gpt2.py made")
    parser.add_argument("--bin", type=Path, default=ROOT / "build" / "bin")
    parser.add_argument(
        "--out", type=Path, default=ROOT / "build" / "quality", help="for results and the picture"
    )
    parser.add_argument(
        "--only",
        nargs="*",
        default=["*"],
        metavar="RUN",
        help="such as '*-compact' or tune-torchao; the other runs' results are read from --out",
    )
    args = parser.parse_args()
    for needed in (args.text, args.model / "tokens.safetensors", args.bin / "gpt"):
        if not needed.exists():
            parser.error(f"there is no {needed}")
    for pattern in args.only:
        if not any(fnmatch("-".join(run), pattern) for run in product(TASKS, LABELS)):
            parser.error(f"no run is {pattern}; join one of {[*TASKS]} to one of {[*LABELS]}")

    args.out.mkdir(parents=True, exist_ok=True)
    run_chosen(args)
    comparisons = [read_comparison(args.out, name) for name in TASKS]
    print(table(comparisons))
    draw(comparisons, args.out / "quality.png")
    print(f"The picture is {args.out / 'quality.png'}.")
    if not all(abs(each.gap("compact")) <= TOLERANCE for each in comparisons):
        sys.exit(f"Compact state is over {TOLERANCE:.0%} from full precision.")


if __name__ == "__main__":
    main()
