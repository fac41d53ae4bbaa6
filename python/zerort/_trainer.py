"""zerort's own API."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
from torch import nn

from . import _attachment
from ._core import Field, InputError, StepResult
from ._interop import ConfigSource, Path, config_from, engine_type
from ._pickles import load_without_code, loadable_bytes
from ._world import together, world

FieldName = Literal["master", "gradient", "first_moment", "second_moment"]


class Trainer:
    """Takes the place of an optimizer and of DDP or FSDP. You go on calling the module itself.

    Every rank makes the same calls in the same order, unless a method says that it is local.
    """

    def __init__(
        self,
        module: nn.Module,
        config: ConfigSource,
        *,
        units: Iterable[nn.Module] | None = None,
        weights: Path | None = None,
        init: Callable[[str, torch.Tensor], object] | None = None,
    ) -> None:
        """Every rank starts from rank 0's values, and the parameters become read-only.

        Args:
            config: A DeepSpeed config, or the path of one.
            units: The submodules that stage 3 gathers one at a time. By default they are the
                outermost entries of each ModuleList and Sequential.
            weights: Safetensors or a checkpoint to start from. With `init`, it may lack some.
            init: Fills a parameter that is on the meta device, given its name and a host tensor.
        """
        meta = next((name for name, each in module.named_parameters() if each.is_meta), None)
        if meta is not None and weights is None and init is None:
            raise InputError(f"'{meta}' is on the meta device; give the trainer weights or init")
        settings = config_from(config)
        self._attached = _attachment.Attachment(
            module,
            settings,
            on_gpu=settings.on_gpu() or any(each.is_cuda for each in module.parameters()),
            dtype=_attachment.common_type(module, settings),
            units=units,
            init=init,
        )
        self._engine = self._attached.engine
        if weights is not None:
            self._engine.load_weights(weights, init is None)

    @property
    def rank(self) -> int:
        return world().rank()

    @property
    def world_size(self) -> int:
        return world().size()

    @property
    def device(self) -> torch.device:
        """Where the weights are, and so where the inputs must be."""
        return self._attached.device

    @property
    def steps(self) -> int:
        """The updates so far, skipped ones included."""
        return self._engine.progress().steps

    @property
    def micro_batch(self) -> int | None:
        """The number of this rank's next micro-batch, over all ranks and steps. None if idle."""
        return self._engine.micro_batch()

    def skip_micro_batch(self) -> None:
        """Local. This rank has no data: it runs the loop on any input, and its loss is ignored."""
        self._engine.skip_micro_batch()

    def backward(self, loss: torch.Tensor | None) -> None:
        """In place of loss.backward(). The loss is one micro-batch's, undivided and unscaled."""
        backward(loss, [self])

    def step(self, *, force_boundary: bool = False, tokens: int | None = None) -> StepResult | None:
        """Ends the micro-batch. If it completes a batch, updates the weights and says how."""
        boundary = self._attached.finish_gradients(force_boundary, tokens)
        return self._attached.apply() if boundary else None

    def gathered(self) -> AbstractContextManager[None]:
        """Holds the whole model, so that each rank can run or read it as it likes."""
        return self._attached.gathered()

    def set_group(
        self,
        parameters: Iterable[torch.Tensor],
        *,
        lr: float | None = None,
        weight_decay: float | None = None,
        betas: tuple[float | None, float | None] = (None, None),
        eps: float | None = None,
    ) -> None:
        """Like an entry of param_groups. What it leaves out follows the config."""
        handles = [self._attached.weight(each).handle for each in parameters]
        self._engine.set_group(handles, lr, weight_decay, *betas, eps)

    def freeze(self, parameters: Iterable[torch.Tensor]) -> None:
        """Between steps. Frees their optimizer state, and turns requires_grad off."""
        self._set_frozen(parameters, True)

    def unfreeze(self, parameters: Iterable[torch.Tensor]) -> None:
        self._set_frozen(parameters, False)

    def _set_frozen(self, parameters: Iterable[torch.Tensor], frozen: bool) -> None:
        weights = [self._attached.weight(each) for each in parameters]
        change = self._engine.freeze if frozen else self._engine.unfreeze
        change([weight.handle for weight in weights])
        for weight in weights:
            weight.frozen, weight.requires_grad = frozen, not frozen
            weight.parameter.requires_grad_(not frozen)

    def read(self, parameter: torch.Tensor, field: FieldName = "master") -> torch.Tensor:
        """One of the parameter's tensors, whole, in FP32 and on the host."""
        return self._attached.weight(parameter).read(_field(field))

    def write(
        self, parameter: torch.Tensor, values: torch.Tensor, field: FieldName = "master"
    ) -> None:
        """Every rank gives the same values."""
        self._attached.weight(parameter).write(_field(field), values)

    def record(self, name: str, value: float) -> None:
        """Local. A point of a curve, for the config's `tensorboard` and `csv_monitor`."""
        self._engine.record(name, value)

    def save(
        self,
        directory: Path,
        state: Mapping[str, Any] | None = None,
        *,
        keep_last: int = 0,
        only_trained: bool = False,
    ) -> None:
        """Adds this step's checkpoint to the directory, with rank 0's `state`."""
        with together("saving the program's state"):
            saved = loadable_bytes(dict(state or {}), strict=True)
        self._engine.save(directory, saved, keep_last, only_trained)

    def resume(self, directory: Path) -> dict[str, Any] | None:
        """Loads the directory's last checkpoint and returns its state, or None if it has none."""
        state = self._engine.resume(directory)
        if state is None:
            return None
        self._attached.weights_changed()
        if not state.startswith(b"PK"):  # C++ saves bytes of its own.
            return {}
        return dict(load_without_code(state, strict=True))

    def export(
        self, file: Path, dtype: torch.dtype = torch.float32, *, only_trained: bool = False
    ) -> None:
        """Streams the weights and buffers into one safetensors file."""
        self._engine.export_weights(file, engine_type(dtype, "the export's type"), only_trained)


def backward(loss: torch.Tensor | None, trainers: Sequence[Trainer]) -> None:
    """One backward pass that gives gradients to several trainers. List the largest first."""
    _attachment.backward(loss, [trainer._attached for trainer in trainers])


def _field(name: str) -> Field:
    if name not in Field.__members__:
        raise InputError(f"the field is '{name}'; it must be one of {', '.join(Field.__members__)}")
    return Field[name]
