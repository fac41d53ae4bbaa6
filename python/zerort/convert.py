"""Converts a checkpoint that DeepSpeed wrote into one that zerort's programs resume from."""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ._attachment import Attachment
from ._core import Error, InputError
from ._deepspeed import checkpoints
from ._deepspeed.moments import optimizer_with
from ._deepspeed.reader import SavedRun, is_deepspeeds
from ._interop import config_from
from ._world import together, world


def _skeleton(saved: SavedRun) -> nn.Module:
    """A module with the checkpoint's names, shapes and ties, and no values in its parameters."""
    root = nn.Module()
    made: dict[str, nn.Parameter] = {}
    for name in saved.model["module"]:
        if (shape := saved.shape(name)) is None:
            continue
        *path, leaf = name.split(".")
        module = root
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = module.get_submodule(part)
        if name in saved.model["buffer_names"]:
            module.register_buffer(leaf, saved.values(name).clone())
        else:
            parameter = nn.Parameter(torch.empty(shape, device="meta"), saved.is_trained(name))
            stored = saved.model["shared_params"].get(name, name)
            module.register_parameter(leaf, made.setdefault(stored, parameter))
    return root


def _host_memory(units: list[nn.Module]) -> str:
    """Room for the engine's buffers, so that even its gradient sums go to the disk.

    It plans for some tiles, three copies of a unit, and a byte for every 32 parameters.
    """
    sizes = [sum(each.nbytes for each in unit.parameters(recurse=False)) for unit in units]
    per_rank = 256 + (4 * max(sizes, default=0) + sum(sizes) // 64) // 2**20
    return f"{per_rank * world().size()}MiB"


def _config(saved: SavedRun, units: list[nn.Module], scratch: Path) -> dict[str, Any]:
    theirs = saved.model["ds_config"]
    per_step = saved.model["global_samples"] // max(1, saved.model["global_steps"])
    micro = theirs.get("train_micro_batch_size_per_gpu")
    if not isinstance(micro, int):
        steps = theirs.get("gradient_accumulation_steps", 1)
        micro = max(1, per_step // (steps * saved.model["dp_world_size"]))
    on_disk = {"device": "nvme", "nvme_path": str(scratch)}
    return {
        "train_micro_batch_size_per_gpu": micro,
        "optimizer": theirs.get("optimizer") or optimizer_with(list(saved.moments)),
        "fp16": {"enabled": saved.loss_scale is not None},
        "zero_optimization": {
            "stage": 3,
            "stage3_param_persistence_threshold": 0,
            "stage3_prefetch_bucket_size": 0,
            "offload_optimizer": on_disk,
            "offload_param": on_disk,
        },
        "zerort": {"host_memory": _host_memory(units)},
    }


def convert(source: Path, destination: Path) -> None:
    folder = source if is_deepspeeds(source) else checkpoints.find(source, None)
    if folder is None or not is_deepspeeds(folder):
        raise InputError(f"{source} holds no checkpoint that DeepSpeed wrote")
    saved = SavedRun(folder)
    skeleton = _skeleton(saved)
    # With every module a unit, no weight stays gathered.
    units = [each for each in skeleton.modules() if each._parameters]
    with together(f"making {destination}"):
        destination.mkdir(parents=True, exist_ok=True)
    config = config_from(_config(saved, units, destination))
    attached = Attachment(skeleton, config, on_gpu=False, dtype=torch.float32, units=units)
    checkpoints.load(attached, folder, strict=False, with_optimizer=True, with_counts=True)
    attached.engine.save(destination, b"", 0, False)
    if world().rank() == 0:
        print(f"{destination} now has step {attached.engine.progress().steps} of {folder}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m zerort.convert", description=__doc__)
    parser.add_argument("source", type=Path, help="a tag's folder, or the one that has `latest`")
    parser.add_argument("destination", type=Path, help="a directory of zerort's checkpoints")
    options = parser.parse_args()
    try:
        convert(options.source, options.destination)
    except (Error, OSError) as error:
        sys.exit(f"zerort.convert: {error}")


if __name__ == "__main__":
    main()
