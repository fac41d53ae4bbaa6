"""Runs the GPT examples, and gives a peer in PyTorch the same model, batches and loss."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).resolve().parents[1]
RANKS = 2
# An example gets none of the variables that tune threads or malloc, even if the caller set some.
PLAIN = {
    key: value
    for key, value in os.environ.items()
    if not key.startswith(("MALLOC_", "OMP_", "GOMP_", "KMP_", "MKL_"))
}


def example_losses(program: Path, flags: Mapping[str, object]) -> Iterator[float]:
    """Launches gpt or torch_gpt, and yields each step's loss as that step ends."""
    command = [str(program.with_name("zerort")), "launch", "-n", str(RANKS), str(program)]
    command += [f"{flag}={value}" for flag, value in flags.items()]
    command += ["--sample=0", "--metrics=/dev/stdout"]
    with subprocess.Popen(command, env=PLAIN, stdout=subprocess.PIPE, text=True) as job:
        for line in job.stdout or ():
            if line.startswith("{"):
                yield float(json.loads(line)["loss"])
    if job.returncode != 0:
        sys.exit(f"{program.name} failed")


def split_mix(seed: int, index: int) -> int:
    """Output `index` of SplitMix64, which is where the examples start each sequence."""
    mask = 2**64 - 1
    bits = seed + (index + 1) * 0x9E3779B97F4A7C15 & mask
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & mask
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & mask
    return bits ^ bits >> 31


def micro_batch(
    tokens: torch.Tensor, number: int, size: int, context: int, seed: int = 0
) -> torch.Tensor:
    sequences = range(number * size, (number + 1) * size)
    starts = [split_mix(seed, index) % (len(tokens) - context) for index in sequences]
    return torch.stack([tokens[start : start + context + 1] for start in starts]).long()


def next_token_loss(model: Any, batch: torch.Tensor) -> torch.Tensor:
    logits = model(batch[:, :-1]).logits.float()
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def load_model(folder: Path, fused_gelu: bool) -> torch.nn.Module:
    """transformers' GPT-2, without dropout."""
    from transformers import AutoModelForCausalLM

    gelu = {"activation_function": "gelu_pytorch_tanh"} if fused_gelu else {}
    return AutoModelForCausalLM.from_pretrained(
        folder, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, use_cache=False, **gelu
    )


def copy_in_bf16(model: Path, folder: Path) -> None:
    for file in model.glob("*.json"):
        shutil.copy(file, folder)
    for file in model.glob("model*.safetensors"):
        weights = {name: values.bfloat16() for name, values in load_file(file).items()}
        save_file(weights, folder / file.name)


def parameter_groups(model: torch.nn.Module) -> list[dict[str, Any]]:
    """Biases and norms have no weight decay."""
    return [
        {"params": [one for one in model.parameters() if one.dim() > 1]},
        {"params": [one for one in model.parameters() if one.dim() == 1], "weight_decay": 0},
    ]


def join_ranks(rank: int, ranks: int, work: Path) -> None:
    """Call it before DeepSpeed is imported. Ranks meet through a file, and talk over loopback."""
    os.environ.update(
        DS_ACCELERATOR="cpu",
        GLOO_SOCKET_IFNAME="lo",
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(ranks),
    )
    torch.distributed.init_process_group(
        "gloo", init_method=(work / "rendezvous").as_uri(), rank=rank, world_size=ranks
    )


def start_deepspeed(model: torch.nn.Module, config: dict[str, Any]) -> Any:
    """An engine that has PyTorch's fused AdamW, with the settings of the config's optimizer."""
    import deepspeed

    # Only inference uses this extension, and starting would compile it.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    settings = config["optimizer"]["params"]
    optimizer = torch.optim.AdamW(parameter_groups(model), **settings, fused=True)
    rest = {key: value for key, value in config.items() if key != "optimizer"}
    return deepspeed.initialize(model=model, optimizer=optimizer, config=rest)[0]
