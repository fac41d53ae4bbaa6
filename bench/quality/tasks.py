"""What is trained, and how the result is scored."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from gpt_runs import ROOT, copy_in_bf16, example_losses, micro_batch, next_token_loss
from safetensors.torch import load_file, save_file


@dataclass(frozen=True)
class Recipe:
    title: str
    steps: int
    batch: int
    context: int
    peak_rate: float
    held_out_sequences: int

    def config(self, ranks: int) -> dict[str, Any]:
        schedule = {
            "warmup_type": "linear",
            "warmup_min_lr": self.peak_rate / 10,
            "warmup_max_lr": self.peak_rate,
            "warmup_num_steps": self.steps // 20,
            "total_num_steps": self.steps,
        }
        return {
            "train_batch_size": self.batch,
            "train_micro_batch_size_per_gpu": self.batch // ranks,
            "gradient_clipping": 1.0,
            "bf16": {"enabled": True},
            "optimizer": {
                "type": "AdamW",
                "params": {"lr": self.peak_rate, "betas": [0.9, 0.95], "weight_decay": 0.1},
            },
            "scheduler": {"type": "WarmupDecayLR", "params": schedule},
            "zero_optimization": {"stage": 2},
        }


FROM_SCRATCH = Recipe(
    "from scratch", steps=800, batch=12, context=64, peak_rate=1e-3, held_out_sequences=512
)
FINE_TUNING = Recipe(
    "fine-tuning", steps=50, batch=4, context=32, peak_rate=1e-4, held_out_sequences=96
)


class Task:
    """Initial weights and batches, which every trainer gets alike.

    The weights are rounded to BF16, since the peers can hold no others. The last tenth of the
    tokens is held out.
    """

    def __init__(self, recipe: Recipe, seed: int, model: Path, tokens: torch.Tensor, work: Path):
        self.recipe = recipe
        self.seed = seed
        self.tokens, self.held_out = tokens.tensor_split([len(tokens) * 9 // 10])
        self.model = work / "start"
        self.tokens_file = work / "tokens.safetensors"
        self.model.mkdir()
        copy_in_bf16(model, self.model)
        save_file({"tokens": self.tokens}, self.tokens_file)

    def batch(self, step: int) -> torch.Tensor:
        return micro_batch(self.tokens, step, self.recipe.batch, self.recipe.context, self.seed)

    def held_out_loss(self, model: torch.nn.Module) -> float:
        size = 16
        batches = [
            micro_batch(self.held_out, number, size, self.recipe.context)
            for number in range(self.recipe.held_out_sequences // size)
        ]
        with torch.no_grad():
            return fmean(next_token_loss(model, batch).item() for batch in batches)


def from_scratch(gpt: Path, text: Path, seed: int, work: Path) -> Task:
    """A run of no steps exports the weights as the seed makes them."""
    model = work / "random"
    flags = {"--config": ROOT / "configs" / "zero2.json", "--data": text, "--seed": seed}
    list(example_losses(gpt, flags | {"--layers": 2, "--steps": 0, "--export": model}))
    tokens = torch.frombuffer(bytearray(text.read_bytes()), dtype=torch.uint8).int()
    return Task(FROM_SCRATCH, seed, model, tokens, work)


def fine_tuning(model: Path, seed: int, work: Path) -> Task:
    return Task(FINE_TUNING, seed, model, load_file(model / "tokens.safetensors")["tokens"], work)
