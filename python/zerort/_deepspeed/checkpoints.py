"""Checkpoints in DeepSpeed's folders. A tag holds zerort's files, or those that DeepSpeed wrote."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .._attachment import Attachment
from .._core import CheckpointSummary, Field, InputError, Progress
from .._pickles import load_without_code, loadable_bytes
from .._world import together, world
from .moments import moments_of
from .optimizers import LIVE_KEYS
from .reader import SavedRun, is_deepspeeds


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


def _set_latest(directory: Path, tag: str) -> None:
    partial = directory / "latest.partial"
    with partial.open("w") as stream:
        stream.write(tag)
        stream.flush()
        os.fsync(stream.fileno())
    partial.replace(directory / "latest")


def save(
    attached: Attachment,
    directory: Path,
    tag: str,
    state: LoopState,
    latest: bool,
    only_trained: bool,
) -> None:
    """Collective. `state` comes with this rank's client state alone."""
    folder = directory / tag
    if is_deepspeeds(folder):
        raise InputError(f"{folder} holds a checkpoint that DeepSpeed wrote; choose another tag")
    with together("saving the client state"):
        clients = [loadable_bytes(state.clients[0])]
    if attached.stage == 3:
        clients *= world().size()
        torch.distributed.all_gather_object(clients, clients[0])
    with together("saving the loop's state"):
        saved = loadable_bytes(vars(state) | {"clients": clients})
    attached.engine.save(folder, saved, 1, only_trained)
    with together("naming the latest checkpoint"):
        if latest and world().rank() == 0:
            _set_latest(directory, tag)


def load(
    attached: Attachment, folder: Path, *, strict: bool, with_optimizer: bool, with_counts: bool
) -> LoopState:
    """Collective. The optimizer's state always brings the counts with it."""
    if is_deepspeeds(folder):
        with together(f"reading {folder}"):
            saved = SavedRun(folder)
            _check_fit(attached, saved, strict, with_optimizer)
        _restore(attached, saved, with_optimizer)
        if with_counts:
            keys = ("global_steps", "skipped_steps", "global_samples")
            _set_counts(attached, *(saved.model[key] for key in keys))
        groups = {name: _live(group) for name, group in saved.groups.items()}
        return LoopState(saved.client_states(), saved.model.get("lr_scheduler"), groups)

    with together(f"reading {folder}"):
        summary = CheckpointSummary.read(folder)
        state = _loop_state(summary)
    if with_optimizer:
        attached.engine.load_checkpoint(summary.path)
    else:
        attached.engine.load_weights(summary.path, strict)
        if with_counts:
            counts = summary.progress
            _set_counts(attached, counts.steps, counts.skipped_steps, summary.samples or 0)
    attached.weights_changed()
    return state


def _loop_state(summary: CheckpointSummary) -> LoopState:
    try:
        saved = load_without_code(summary.shared)
        return LoopState(**saved | {"clients": list(map(load_without_code, saved["clients"]))})
    except (KeyError, TypeError) as error:
        raise InputError(f"{summary.path} is not from save_checkpoint(): {error!r}") from error


def _set_counts(attached: Attachment, steps: int, skipped: int, samples: int) -> None:
    engine = attached.engine
    engine.set_progress(Progress(steps, skipped, samples // engine.micro_batch_size()))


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
    if with_optimizer and saved.moments and list(saved.moments) != moments_of(attached.config):
        raise InputError(f"{saved.folder} is of another optimizer, with {list(saved.moments)}")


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
    if with_optimizer and saved.loss_scale:
        attached.engine.restore_loss_scale(*saved.loss_scale)
