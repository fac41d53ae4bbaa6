"""Checkpoints in DeepSpeed's folders. A tag holds zerort's files, or those that DeepSpeed wrote."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .._attachment import Attachment
from .._core import Config, Field, InputError, Progress
from .._world import together, world
from .optimizers import LIVE_KEYS
from .reader import SavedRun, is_deepspeeds, load_without_code

_LOOP_STATE = "loop_state.pt"


@dataclass
class LoopState:
    """What a checkpoint holds beside the engine's own state."""

    #: Each rank's at stage 3, and otherwise rank 0's.
    clients: list[dict[str, Any]]
    scheduler: dict[str, Any] | None
    #: Each group's settings, under the name of one or more of its parameters.
    groups: dict[str, dict[str, Any]]


def settings_by_name(attached: Attachment, groups: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        attached.weight(each).name: _live(group) for group in groups for each in group["params"]
    }


def _live(group: dict[str, Any]) -> dict[str, Any]:
    return {key: group[key] for key in (*LIVE_KEYS, "initial_lr") if key in group}


def find(directory: Path, tag: object) -> Path | None:
    if tag is None:
        if not (directory / "latest").is_file():
            warnings.warn(f"nothing was loaded, because {directory} has no file named 'latest'")
            return None
        tag = (directory / "latest").read_text().strip()
    folder = directory / str(tag)
    if not folder.is_dir():
        raise InputError(f"there is no checkpoint {folder}")
    return folder


def _replace(file: Path, write: Any) -> None:
    partial = file.with_name(f"{file.name}.partial")
    with partial.open("wb") as stream:
        write(stream)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(file)


def save(
    attached: Attachment,
    directory: Path,
    tag: str,
    state: LoopState,
    latest: bool,
    only_trained: bool,
) -> None:
    folder = directory / tag
    if is_deepspeeds(folder):
        raise InputError(f"{folder} holds a checkpoint that DeepSpeed wrote; choose another tag")
    attached.engine.save(folder, b"", 1, only_trained)
    with together("saving the loop's state"):
        if world().rank() == 0:
            _replace(folder / _LOOP_STATE, lambda stream: torch.save(vars(state), stream))
            if latest:
                _replace(directory / "latest", lambda stream: stream.write(tag.encode()))


def load(attached: Attachment, folder: Path, strict: bool, with_optimizer: bool) -> LoopState:
    if is_deepspeeds(folder):
        with together(f"reading {folder}"):
            saved = SavedRun(folder)
            _check_fit(attached, saved, strict, with_optimizer)
        _restore(attached, saved, with_optimizer)
        groups = {name: _live(group) for name, group in saved.groups.items()}
        return LoopState(saved.client_states(), saved.model.get("lr_scheduler"), groups)

    with together(f"reading {folder}"):
        state = LoopState(**load_without_code(folder / _LOOP_STATE))
    if with_optimizer:
        attached.engine.load_checkpoint(folder)
    else:
        attached.engine.load_weights(folder, strict)
    attached.weights_changed()
    return state


def _check_fit(attached: Attachment, saved: SavedRun, strict: bool, with_optimizer: bool) -> None:
    """Before anything is written, so that a checkpoint which is refused has changed nothing."""
    ours = attached.module.state_dict(keep_vars=True)
    shapes = {name: saved.shape(name) for name in ours}
    if not any(shape is not None for shape in shapes.values()):
        raise InputError(f"{saved.folder} has none of this model's names")
    for name, tensor in ours.items():
        weight = attached.weights.get(tensor)
        shape = weight.shape if weight else tensor.shape
        if shapes[name] is None and strict:
            raise InputError(f"{saved.folder} has no '{name}'")
        if shapes[name] not in (None, shape):
            raise InputError(f"'{name}' is {shape} here, and {shapes[name]} in {saved.folder}")
        if weight and shapes[name] is not None and not weight.dtype.is_floating_point:
            raise InputError(f"'{name}' has integers, which are not read from DeepSpeed's files")
    if strict and (extra := saved.names() - ours.keys()):
        raise InputError(f"{saved.folder} has '{min(extra)}', which this model lacks")
    if with_optimizer and saved.moments and list(saved.moments) != _state_names(attached.config):
        raise InputError(f"{saved.folder} is of another optimizer, with {list(saved.moments)}")


def _state_names(config: Config) -> list[str]:
    rule = (config.get("optimizer.type") or "").lower()
    if rule == "sgd":
        return ["momentum_buffer"] if float(config.get("optimizer.params.momentum") or 0) else []
    return {"adagrad": ["sum"], "lion": ["exp_avg"]}.get(rule, ["exp_avg", "exp_avg_sq"])


def _restore(attached: Attachment, saved: SavedRun, with_optimizer: bool) -> None:
    for weight in attached.weights.values():
        if saved.shape(weight.name) is None:
            continue
        weight.write(Field.master, saved.values(weight.name))
        if with_optimizer and not weight.frozen and saved.is_trained(weight.name):
            for key, field in saved.moments.items():
                weight.write(field, saved.moment(weight.name, key))
            attached.engine.set_updates(weight.handle, saved.updates(weight.name))
    for name, buffer in attached.module.named_buffers():
        if saved.shape(name) is not None:
            buffer.copy_(saved.values(name))
    if with_optimizer:
        micro_batches = saved.model["global_samples"] // attached.engine.micro_batch_size()
        steps, skipped = saved.model["global_steps"], saved.model["skipped_steps"]
        attached.engine.set_progress(Progress(steps, skipped, micro_batches))
        if saved.loss_scale != attached.engine.loss_scale() and world().rank() == 0:
            warnings.warn(f"the loss scale starts from the config's, and not {saved.loss_scale}")
