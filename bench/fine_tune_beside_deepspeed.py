#!/usr/bin/env python3
"""Fine-tunes a GPT-2 with torch_gpt and with DeepSpeed, on two CPU ranks, and plots both losses.

Both get the same weights, batches and config. It fails if a step's losses differ by over 2%.
Needs: pip install torch transformers deepspeed matplotlib
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parents[1]
RANKS = 2
TOLERANCE = 0.02


def split_mix(index: int) -> int:
    """Output `index` of SplitMix64 from seed 0, which is where torch_gpt starts each sequence."""
    mask = 2**64 - 1
    bits = (index + 1) * 0x9E3779B97F4A7C15 & mask
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & mask
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & mask
    return bits ^ bits >> 31


def micro_batch(tokens: torch.Tensor, number: int, size: int, context: int) -> torch.Tensor:
    sequences = range(number * size, (number + 1) * size)
    starts = [split_mix(index) % (len(tokens) - context) for index in sequences]
    return torch.stack([tokens[start : start + context + 1] for start in starts]).long()


def start_deepspeed(rank: int, args: argparse.Namespace, work: Path) -> Any:
    os.environ.update(
        DS_ACCELERATOR="cpu",
        GLOO_SOCKET_IFNAME="lo",
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(RANKS),
    )
    import deepspeed
    from transformers import AutoModelForCausalLM

    # Plain Gloo will do for losses, and spares the compiling of DeepSpeed's shared-memory op.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // RANKS))
    torch.distributed.init_process_group(
        "gloo", init_method=(work / "rendezvous").as_uri(), rank=rank, world_size=RANKS
    )
    model = AutoModelForCausalLM.from_pretrained(
        args.model, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, use_cache=False
    )
    groups = [
        {"params": [one for one in model.parameters() if one.dim() > 1]},
        {"params": [one for one in model.parameters() if one.dim() == 1], "weight_decay": 0},
    ]
    config = json.loads(args.config.read_text())
    if args.bf16:
        config["bf16"] = {"enabled": True}
    return deepspeed.initialize(model=model, model_parameters=groups, config=config)[0]


def deepspeed_rank(rank: int, args: argparse.Namespace, work: Path) -> None:
    engine = start_deepspeed(rank, args, work)
    tokens = load_file(args.model / "tokens.safetensors")["tokens"]
    rounds = engine.gradient_accumulation_steps()
    size = engine.train_micro_batch_size_per_gpu()
    losses = torch.zeros(args.steps, dtype=torch.float64)
    for turn in range(args.steps * rounds):
        batch = micro_batch(tokens, turn * RANKS + rank, size, args.context)
        logits = engine(batch[:, :-1]).logits.float()
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        losses[turn // rounds] += loss.item() / (rounds * RANKS)
        engine.backward(loss)
        engine.step()
    torch.distributed.all_reduce(losses)
    if rank == 0:
        (work / "deepspeed.json").write_text(json.dumps(losses.tolist()))
    torch.distributed.destroy_process_group()


def run_deepspeed(args: argparse.Namespace, work: Path) -> list[float]:
    processes: Any = torch.multiprocessing
    processes.spawn(deepspeed_rank, (args, work), nprocs=RANKS)
    return [float(loss) for loss in json.loads((work / "deepspeed.json").read_text())]


def run_torch_gpt(args: argparse.Namespace, work: Path) -> list[float]:
    metrics = work / "metrics.jsonl"
    flags = {
        "--config": args.config,
        "--model": args.model,
        "--tokens": args.model / "tokens.safetensors",
        "--context": args.context,
        "--steps": args.steps,
        "--sample": 0,
        "--metrics": metrics,
    }
    command = [args.bin / "zerort", "launch", "-n", str(RANKS), args.bin / "torch_gpt"]
    command += [f"{flag}={value}" for flag, value in flags.items()]
    if args.bf16:
        command.append("--set=bf16.enabled=true")
    subprocess.run(command, check=True, stdout=sys.stderr)
    return [float(json.loads(line)["loss"]) for line in metrics.read_text().splitlines()]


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
    parser.add_argument("--bf16", action="store_true", help="whatever the config says")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--context", type=int, default=32)
    parser.add_argument("--plot", type=Path, default=Path("fine-tune.png"))
    args = parser.parse_args()
    for needed in (args.model / "tokens.safetensors", args.bin / "torch_gpt", args.config):
        if not needed.exists():
            parser.error(f"there is no {needed}")

    with tempfile.TemporaryDirectory() as work:
        ours = run_torch_gpt(args, Path(work))
        theirs = run_deepspeed(args, Path(work))
    plot(ours, theirs, f"{args.model.resolve().name} on {RANKS} ranks", args.plot)

    gaps = [abs(our / their - 1) for our, their in zip(ours, theirs, strict=True)]
    print("step  torch_gpt  DeepSpeed  difference")
    for step, (our, their, gap) in enumerate(zip(ours, theirs, gaps, strict=True), 1):
        print(f"{step:4}  {our:9.4f}  {their:9.4f}  {gap:10.3%}")
    print(f"At most {max(gaps):.3%} apart. The curves are in {args.plot}.")
    if not all(gap <= TOLERANCE for gap in gaps):
        sys.exit(f"That is more than {TOLERANCE:.0%}")


if __name__ == "__main__":
    main()
