"""Writes tests/data/deepspeed-python's checkpoints, with the real DeepSpeed on two ranks.

    torchrun --nproc-per-node 2 bench/on_deepspeed.py tests/python/ranks/make_checkpoints.py OUT

Beside each, expected.safetensors has the live engine's whole tensors, and its weights and rates
two steps later. loss-scale/expected.json has the scales that follow in each of FUTURES.
"""

import json
import math
import sys
from pathlib import Path

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from safetensors.torch import save_file

BF16 = {"bf16": {"enabled": True}}
CASES = {
    "stage1": ({"stage": 1}, BF16),
    "stage2-fp32": ({"stage": 2}, {}),
    "stage2-fp16": ({"stage": 2}, {"fp16": {"enabled": True, "initial_scale_power": 4}}),
    "stage2-aligned": ({"stage": 2, "parameter_alignment": True}, BF16),
    "stage2-round-robin": ({"stage": 2, "round_robin_gradients": True}, BF16),
    "stage3": ({"stage": 3, "stage3_param_persistence_threshold": 6}, BF16),
    "stage3-sub-groups": ({"stage": 3, "sub_group_size": 10}, {}),
}
SCALING = {"fp16": {"enabled": True, "initial_scale_power": 6, "loss_scale_window": 4}}
#: A letter for each step: it overflows, or is clean.
PAST, FUTURES = "OOcc", ("Oc", "cccc")


class Model(torch.nn.Module):
    """Odd sizes, a tied weight, a frozen layer and a buffer."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(7, 5)
        self.up = torch.nn.Linear(5, 3)
        self.frozen = torch.nn.Linear(3, 3).requires_grad_(False)
        self.down = torch.nn.Linear(3, 5)
        self.head = torch.nn.Linear(5, 7)
        self.head.weight = self.embedding.weight
        self.register_buffer("gain", torch.zeros(5))

    def forward(self, tokens):
        hidden = self.down(self.frozen(self.up(self.embedding(tokens))))
        logits = self.head(hidden * self.gain.to(hidden.dtype))
        return torch.nn.functional.cross_entropy(logits.float(), tokens)


def start(case, seed=0):
    zero, precision = ({"stage": 2}, SCALING) if case == "loss-scale" else CASES[case]
    torch.manual_seed(seed)
    model = Model()
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [
        {"params": [each for each in trained if each.dim() > 1]},
        {"params": [each for each in trained if each.dim() == 1], "weight_decay": 0.0},
    ]
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "optimizer": {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 8}},
        "zero_optimization": {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, **zero},
        **precision,
    }
    return model, deepspeed.initialize(model=model, model_parameters=groups, config=config)[0]


def go_on(engine, steps=2):
    torch.manual_seed(10 * engine.global_steps + engine.global_rank)
    for _ in range(2 * steps):
        engine.backward(engine(torch.randint(7, (4,))))
        engine.step()


def scales_after(engine, steps):
    scales = []
    for step in steps:
        for _ in range(2):
            engine.backward(engine(torch.arange(4)) * (math.inf if step == "O" else 1))
            engine.step()
        scales.append(engine.optimizer.loss_scale)
    return scales


def weights(model, prefix):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {
            f"{prefix}/{name}": each.detach().clone() for name, each in model.named_parameters()
        }


def write(case, folder):
    model, engine = start(case)
    model.gain.fill_(1.5)
    go_on(engine, 3)
    engine.save_checkpoint(str(folder), client_state={"epoch": 11})
    if engine.zero_optimization_stage() < 3:
        # DeepSpeed 0.20.3 links the moments of the first group only, so reading the others fails.
        engine.optimizer._relink_hp_params_optimizer_state()
    expected = weights(model, "weight")
    for name, each in model.named_parameters():
        # With round_robin_gradients, its safe_get_full_* read the wrong ranges.
        if each.requires_grad and "round-robin" not in case:
            expected[f"master/{name}"] = safe_get_full_fp32_param(each).clone()
            for moment in ("exp_avg", "exp_avg_sq"):
                expected[f"{moment}/{name}"] = safe_get_full_optimizer_state(each, moment).clone()
    go_on(engine)
    expected |= weights(model, "later") | {"later_lr": torch.tensor(engine.get_lr())}
    if engine.global_rank == 0:
        save_file(expected, folder / "expected.safetensors")


def write_loss_scale(folder):
    expected = {}
    for future in FUTURES:
        _, engine = start("loss-scale")
        scales_after(engine, PAST)
        engine.save_checkpoint(str(folder))
        expected[future] = scales_after(engine, future)
    if engine.global_rank == 0:
        (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    out = Path(sys.argv[1])
    for case in CASES:
        write(case, out / case)
    write_loss_scale(out / "loss-scale")
    for script in out.glob("*/*.py"):  # DeepSpeed copies its own code there.
        script.unlink(missing_ok=True)
