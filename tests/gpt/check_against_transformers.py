"""Checks a GPT program against transformers: its first loss, and that its export generates.

The model folder is one that scripts/prepare_model.py made.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

CONFIG = Path(__file__).parents[2] / "configs" / "zero2.json"
SEQUENCES = 2
CONTEXT = 64


def split_mix(index: int) -> int:
    """Output `index` of SplitMix64 from seed 0, which is where gpt starts each sequence."""
    mask = 2**64 - 1
    bits = (index + 1) * 0x9E3779B97F4A7C15 & mask
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & mask
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & mask
    return bits ^ bits >> 31


def first_loss(model: Any, tokens: torch.Tensor) -> float:
    starts = [split_mix(index) % (len(tokens) - CONTEXT) for index in range(SEQUENCES)]
    batch = torch.stack([tokens[start : start + CONTEXT + 1] for start in starts]).long()
    with torch.no_grad():
        logits = model(batch[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch[:, 1:]).item()


def fine_tune(command: list[str], model: Path, export: Path) -> float:
    """Returns the first loss."""
    metrics = export / "metrics.jsonl"
    flags = {
        "--config": CONFIG,
        "--model": model,
        "--tokens": model / "tokens.safetensors",
        "--context": CONTEXT,
        "--steps": 3,
        "--sample": 8,
        "--metrics": metrics,
        "--export": export,
    }
    settings = [
        f"train_batch_size={SEQUENCES}",
        "train_micro_batch_size_per_gpu=1",
        "scheduler.params.warmup_num_steps=2",
    ]
    arguments = [f"{flag}={value}" for flag, value in flags.items()]
    subprocess.run([*command, *arguments, *(f"--set={one}" for one in settings)], check=True)
    return float(json.loads(metrics.read_text().splitlines()[0])["loss"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as: build/bin/gpt")
    args = parser.parse_args()
    tokens = load_file(args.model / "tokens.safetensors")["tokens"]

    with tempfile.TemporaryDirectory() as export:
        found = fine_tune(args.command, args.model, Path(export))
        expected = first_loss(AutoModelForCausalLM.from_pretrained(args.model), tokens)
        print(f"First loss: {found:.5f}, and {expected:.5f} in transformers")
        if not abs(found / expected - 1) < 0.01:
            sys.exit("The first losses differ by more than 1%")

        loaded: Any = AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
        tuned, report = loaded
        if any(report.values()):
            sys.exit(f"The export does not load cleanly: {report}")
        after = first_loss(tuned, tokens)
        print(f"The export's loss on that batch: {after:.5f}")
        if not after < expected:
            sys.exit("The export has not learnt")

        tokenizer = AutoTokenizer.from_pretrained(export)
        text = tuned.generate(**tokenizer("The king said", return_tensors="pt"), max_new_tokens=12)
        print(f"It generates: {tokenizer.decode(text[0])!r}")


if __name__ == "__main__":
    main()
