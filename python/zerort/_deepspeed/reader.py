"""Reads the checkpoints that DeepSpeed writes at stages 1 to 3, a tensor at a time."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._core import Field, InputError
from .._pickles import drop_pages, load_without_code
from .moments import MOMENTS

#: The keys of a model file that are not the program's.
_ENGINE_KEYS = """buffer_names checkpoint_parallel_dimensions data_sampler dp_world_size
    frozen_param_fragments frozen_param_shapes global_steps lr_scheduler module mp_world_size
    optimizer random_ltd skipped_steps sparse_tensor_module_names""".split()


def is_deepspeeds(folder: Path) -> bool:
    return any(folder.glob("*_model_states.pt"))


def _by_rank(folder: Path, ending: str) -> list[Path]:
    files = {
        int(found[1]): file
        for file in folder.iterdir()
        if (found := re.fullmatch(rf"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_{ending}", file.name))
    }
    return [files[rank] for rank in sorted(files)]


@dataclass
class _Place:
    """Where a trained parameter lies in the optimizer's flat vectors."""

    vector: int
    first: int
    shape: torch.Size


class LossScale(NamedTuple):
    scale: float
    #: Towards the next doubling.
    clean_steps: int
    hysteresis: int


def _dynamic_scale(scaler: Any) -> LossScale | None:
    if not hasattr(scaler, "cur_iter"):
        return None
    # DeepSpeed's window opens after the first clean step.
    clean = max(0, scaler.cur_iter - scaler.last_overflow_iter - 2)
    found = LossScale(
        float(scaler.cur_scale), int(clean % scaler.scale_window), int(scaler.cur_hysteresis)
    )
    if not 0 < found.scale < math.inf or min(found) < 0:
        raise ValueError(f"it has {found}")
    return found


class SavedRun:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._last_read: list[torch.Tensor] = []
        try:
            self._open()
        except (LookupError, AttributeError, ArithmeticError, TypeError, ValueError) as error:
            raise InputError(f"{folder} is not laid out as DeepSpeed 0.20's: {error!r}") from error

    def _refuse(self, variant: str) -> InputError:
        return InputError(f"{self.folder} is {variant}, which zerort does not read")

    def _open(self) -> None:
        folder = self.folder
        if any(folder.glob("*expert*")):
            raise self._refuse("a checkpoint with expert files")
        if (folder / "offloaded_tensors").exists():
            raise self._refuse("a checkpoint of NVMe offload")
        model_files = _by_rank(folder, r"model_states\.pt") or [
            folder / "mp_rank_00_model_states.pt"
        ]
        self._models = [load_without_code(file) for file in model_files]
        self.model = self._models[0]
        if self.model["mp_world_size"] > 1:
            raise self._refuse("a checkpoint with model parallelism")
        files = _by_rank(folder, r"optim_states\.pt")
        if not files:
            raise self._refuse("a checkpoint without ZeRO's optimizer files, as at stage 0")
        states = [load_without_code(file)["optimizer_state_dict"] for file in files]
        self._stage3 = "fp32_flat_groups" in states[0]
        ranks = self.model["dp_world_size"]
        if len(files) != ranks or (self._stage3 and len(model_files) != ranks):
            raise InputError(f"{folder} was saved by {ranks} ranks, and lacks some of their files")

        inner = "optimizer_state_dict" if self._stage3 else "base_optimizer_state"
        if isinstance(states[0][inner], list):
            raise self._refuse("an elastic checkpoint")
        masters = "fp32_flat_groups" if self._stage3 else "single_partition_of_fp32_groups"
        self._masters = [state[masters] for state in states]
        self._states = [state[inner]["state"] for state in states]
        self.loss_scale = _dynamic_scale(states[0].get("loss_scaler"))
        self._find_places(states[0].get("param_alignment_paddings"))

        keys: set[str] = next(iter(self._states[0].values()), {}).keys() - {"step"}
        if keys - MOMENTS.keys():
            raise self._refuse(f"a checkpoint of an optimizer that keeps {sorted(keys)}")
        self.moments: dict[str, Field] = {key: MOMENTS[key] for key in sorted(keys)}
        group_of = {i: group for group in states[0][inner]["param_groups"] for i in group["params"]}
        self.groups = {name: group_of[place.vector] for name, place in self._places.items()}

    def _find_places(self, gaps: list[list[int]] | None) -> None:
        self._places: dict[str, _Place] = {}
        for vector, shapes in enumerate(self.model["param_shapes"]):
            first = 0
            for index, (name, shape) in enumerate(shapes.items()):
                self._places[name] = _Place(vector, first, shape)
                if self._stage3:
                    first += self._width(shape)
                else:
                    first += shape.numel() + (gaps[vector][index] if gaps else 0)
            lengths = [masters[vector].numel() for masters in self._masters]
            padding = gaps[vector][-1] if gaps and shapes else 0
            if first - padding > (min(lengths) if self._stage3 else sum(lengths)):
                raise ValueError(f"flat vector {vector} is shorter than its parameters")

    def _width(self, shape: torch.Size) -> int:
        """At stage 3, each rank has a slice of this length of every parameter."""
        return int(-(-shape.numel() // len(self._masters)))

    def _stored_name(self, name: str) -> str:
        return str(self.model["shared_params"].get(name, name))

    def _frozen_shapes(self) -> dict[str, torch.Size]:
        return self.model.get("frozen_param_shapes") or {}

    def names(self) -> set[str]:
        return {*self._places, *self.model["module"]}

    def is_trained(self, name: str) -> bool:
        return self._stored_name(name) in self._places

    def shape(self, name: str) -> torch.Size | None:
        """Of a parameter or a buffer. None if there is no such tensor."""
        name = self._stored_name(name)
        if name in self._places:
            return self._places[name].shape
        if name in self._frozen_shapes():
            return self._frozen_shapes()[name]
        whole = not self._stage3 or name in self.model["buffer_names"]
        found = self.model["module"].get(name) if whole else None
        return None if found is None else found.shape

    def values(self, name: str) -> torch.Tensor:
        """A trained parameter's master, or the values of any other tensor."""
        name = self._stored_name(name)
        if place := self._places.get(name):
            return self._join([masters[place.vector] for masters in self._masters], place)
        if self._stage3 and name in self._frozen_shapes():
            slices = [model["frozen_param_fragments"][name] for model in self._models]
            return self._join(slices, _Place(0, 0, self._frozen_shapes()[name]))
        found: torch.Tensor = self.model["module"][name]
        self._turn_to([found])
        return found

    def moment(self, name: str, key: str) -> torch.Tensor:
        place = self._places[self._stored_name(name)]
        return self._join([state[place.vector][key] for state in self._states], place)

    def updates(self, name: str) -> int:
        """PyTorch's optimizers count them in the state, and FusedAdam in the group."""
        name = self._stored_name(name)
        state = self._states[0].get(self._places[name].vector, {})
        applied = self.model["global_steps"] - self.model["skipped_steps"]
        return int(state.get("step", self.groups[name].get("step", applied)))

    def _turn_to(self, tensors: list[torch.Tensor]) -> None:
        """Only what is being read stays in memory."""
        for tensor in self._last_read:
            drop_pages(tensor)
        self._last_read = tensors

    def _join(self, vectors: list[torch.Tensor], place: _Place) -> torch.Tensor:
        self._turn_to(vectors)
        first, count = place.first, place.shape.numel()
        parts = []
        for vector in vectors:
            if self._stage3:
                parts.append(vector[first : first + self._width(place.shape)])
            else:  # The ranks' vectors lie end to end.
                parts.append(vector[max(first, 0) : max(first + count, 0)])
                first -= vector.numel()
        return torch.cat(parts)[:count].view(place.shape)

    def client_states(self) -> list[dict[str, Any]]:
        return [
            {key: value for key, value in model.items() if key not in _ENGINE_KEYS}
            for model in self._models
        ]
