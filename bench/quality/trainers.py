"""The ways to train. Each holds BF16 weights and computes from them in FP32."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from gpt_runs import (
    RANKS,
    example_losses,
    load_model,
    next_token_loss,
    parameter_groups,
    start_deepspeed,
)

from quality.tasks import Task


@dataclass
class Run:
    losses: list[float]
    held_out: float


class Widened(torch.nn.Module):
    """Computes in FP32 from BF16 weights, as gpt does. Gradients come back rounded to BF16."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.model = load_model(folder, fused_gelu=True).bfloat16()

    def forward(self, tokens: torch.Tensor) -> Any:
        weights = {name: weight.float() for name, weight in self.model.named_parameters()}
        return torch.func.functional_call(self.model, weights, tokens)


def with_zerort(task: Task, gpt: Path, state: str, work: Path) -> Run:
    config, export = work / "config.json", work / "trained"
    config.write_text(json.dumps(task.recipe.config(RANKS) | {"zerort": {"state": state}}))
    flags = {
        "--config": config,
        "--model": task.model,
        "--tokens": task.tokens_file,
        "--context": task.recipe.context,
        "--steps": task.recipe.steps,
        "--seed": task.seed,
        "--export": export,
    }
    losses = list(example_losses(gpt, flags))
    return Run(losses, task.held_out_loss(Widened(export)))


def with_deepspeed(task: Task) -> Run:
    config = task.recipe.config(ranks=1)
    config["bf16"] |= {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
    model = Widened(task.model)
    engine = start_deepspeed(model, config)
    losses = []
    for step in range(task.recipe.steps):
        loss = next_token_loss(engine, task.batch(step))
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return Run(losses, task.held_out_loss(model))


def with_torchao(task: Task) -> Run:
    from deepspeed.runtime.lr_schedules import WarmupDecayLR
    from torchao.optim import AdamW8bit

    config = task.recipe.config(ranks=1)
    model = Widened(task.model)
    torch.manual_seed(task.seed)
    # torchao's README advises stochastic rounding for BF16 weights that have no masters.
    optimizer = AdamW8bit(
        parameter_groups(model), **config["optimizer"]["params"], bf16_stochastic_round=True
    )
    schedule = WarmupDecayLR(optimizer, **config["scheduler"]["params"])
    losses = []
    for step in range(task.recipe.steps):
        loss = next_token_loss(model, task.batch(step))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config["gradient_clipping"])
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    return Run(losses, task.held_out_loss(model))
