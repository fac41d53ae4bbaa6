"""Parameters whose values are kept elsewhere: by an engine, or by one rank until there is one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn

import torch

from . import _core
from ._core import Field, InputError
from ._interop import array

if TYPE_CHECKING:
    from ._attachment import Attachment

#: PyTorch 2.11 cannot point a storage elsewhere, so there a gathered weight is copied into its own.
_STORAGE_CAN_MOVE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")


class Holder(ABC):
    """Keeps a parameter's values."""

    def __init__(
        self, parameter: torch.nn.Parameter, shape: torch.Size, dtype: torch.dtype
    ) -> None:
        self.parameter = parameter
        self.shape = shape
        self.dtype = dtype
        #: Whether the parameter has a copy of this rank's own, which the program may write to.
        self.pinned = False

    @abstractmethod
    def fetch(self) -> torch.Tensor:
        """Collective. A copy of the values."""

    @abstractmethod
    def store(self, values: torch.Tensor) -> None:
        """Collective, with the same values on every rank."""

    @abstractmethod
    def surrender(self) -> torch.Tensor:
        """Collective. The values at full precision, for the engine that takes them over."""

    def pin(self) -> None:
        self.parameter.data = self.fetch()
        self.pinned = True

    def unpin(self) -> None:
        self.pinned = False


def holder_of(parameter: torch.Tensor) -> Holder | None:
    return getattr(parameter, "_zerort", None)


def set_holder(holder: Holder) -> None:
    vars(holder.parameter)["_zerort"] = holder


@dataclass(eq=False)
class Unit:
    """Weights that stage 3 gathers together. Without a module, they stay gathered."""

    name: str
    handle: _core.Unit
    module: torch.nn.Module | None
    weights: list[Weight] = field(default_factory=list)

    def readable(self) -> bool:
        return all(weight.scopes > 0 or weight.pinned for weight in self.weights)


class Weight(Holder):
    """A parameter whose memory is an engine's."""

    owner: Attachment

    def __init__(
        self,
        name: str,
        parameter: torch.nn.Parameter,
        shape: torch.Size,
        dtype: torch.dtype,
        handle: _core.Parameter,
        frozen: bool,
    ) -> None:
        super().__init__(parameter, shape, dtype)
        self.name = name
        self.handle = handle
        self.frozen = frozen
        self.requires_grad = parameter.requires_grad
        self.units: list[Unit] = []
        self.scopes = 0
        self.version = 0
        self._window: torch.Tensor | None = None

    def __reduce__(self) -> NoReturn:
        raise InputError(
            f"'{self.name}' belongs to an engine, so neither it nor its module can be pickled; "
            "save a state_dict(), or use save_16bit_model() or Trainer.export()"
        )

    @property
    def outside(self) -> bool:
        """Whether it belongs to a module that is no unit, and so is always gathered."""
        return any(unit.module is None for unit in self.units)

    def attach(self, owner: Attachment) -> None:
        """Drops the parameter's own values. Reading it is an error until show()."""
        self.owner = owner
        self._absent = torch.empty(1, dtype=self.dtype, device=owner.device).expand(self.shape)
        parameter = self.parameter
        if parameter.is_meta:  # Its `data` cannot change to another kind of device.
            real = torch.nn.Parameter(self._absent, parameter.requires_grad)
            vars(real).update(vars(parameter))
            torch.utils.swap_tensors(parameter, real)
        parameter.grad = None
        parameter.data = self._absent
        torch._C._set_storage_data_ptr_access_error_msg(
            self._absent.untyped_storage()._cdata,
            f"'{self.name}' is sharded at stage 3, and was used outside a call of its unit; gather "
            "it first, or choose a unit that holds this use too, by Trainer's units= or "
            "DeepSpeed's set_z3_leaf_modules()",
        )
        self.version = parameter._version
        set_holder(self)

    def show(self) -> None:
        """Calls nest, since a tied weight is in several scopes."""
        self.scopes += 1
        if self.scopes > 1:
            return
        # Autograd has saved views of the weight, and only their common storage can move them all.
        if self._window is None:
            self._window = self._new_window()
        if self._copied():
            self._window.untyped_storage().resize_(self._window.nbytes)
            self._window.copy_(self._engine_memory())
        elif self._window.data_ptr() != self.owner.engine.address(self.handle):
            moved = self._engine_memory().untyped_storage()
            self._window.untyped_storage()._swap_data_ptr_(moved)  # type: ignore[attr-defined]
        self._point()

    def hide(self) -> None:
        self.scopes -= 1
        if self.scopes > 0:
            return
        self._point()
        if self._window is not None and self._copied():
            self._window.untyped_storage().resize_(0)

    def lends_to(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor is a view of the weight that will not outlast stage 3's scopes."""
        return (
            self._window is not None
            and torch._C._has_storage(tensor)
            and torch._C._is_alias_of(tensor, self._window)  # type: ignore[attr-defined]
            and not self.outside
        )

    def _copied(self) -> bool:
        return not _STORAGE_CAN_MOVE and self.owner.stage == 3 and not self.outside

    def _new_window(self) -> torch.Tensor:
        # The first call may be an evaluation, and training must be able to use the same tensor.
        with torch.inference_mode(False):
            if self._copied():
                return torch.empty(self.shape, dtype=self.dtype, device=self.owner.device)
            return self._engine_memory()

    def _engine_memory(self) -> torch.Tensor:
        device = self.owner.device
        if self.shape.numel() == 0:
            return torch.empty(self.shape, dtype=self.dtype, device=device)
        return torch.from_dlpack(self.owner.engine.weights(self.handle, device.index or 0))

    def _point(self) -> None:
        if not self.pinned:
            shown = self.scopes > 0 and self._window is not None
            self.parameter.data = self._window if shown else self._absent  # type: ignore[assignment]

    def check_untouched(self) -> None:
        parameter = self.parameter
        if parameter.requires_grad != self.requires_grad:
            raise InputError(
                f"requires_grad of '{self.name}' has changed since training began; use "
                "zerort.Trainer's freeze() and unfreeze() for that"
            )
        if self.pinned:
            return
        shown = self._window if self.scopes > 0 else None
        if shown is not None and parameter.data_ptr() != shown.data_ptr():
            raise InputError(
                f"'{self.name}' no longer holds the engine's weights; move or cast a module "
                "before training begins"
            )
        if parameter._version != self.version:
            self.version = parameter._version
            raise InputError(
                f"'{self.name}' was modified in place, which may have spoiled its master; set it "
                "with Trainer.write(), or DeepSpeed's safe_set_full_fp32_param()"
            )

    def invalidate_graphs(self) -> None:
        """Lets autograd refuse a graph that has saved the earlier values."""
        self.version -= self.parameter._version
        torch.autograd.graph.increment_version(self.parameter)
        self.version += self.parameter._version

    def read(self, field: Field) -> torch.Tensor:
        values = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        self.owner.engine.read(self.handle, field, array(values))
        return values

    def write(self, field: Field, values: torch.Tensor) -> None:
        values = values.detach().to("cpu", torch.float32).contiguous()
        self.owner.engine.write(self.handle, field, array(values))
        if field is Field.master:
            self.invalidate_graphs()

    def fetch(self) -> torch.Tensor:
        if self.scopes > 0:
            return self._engine_memory().clone()
        with self.owner.open(self.units[0]):
            return self._engine_memory().clone()

    def store(self, values: torch.Tensor) -> None:
        values = values.cpu()
        if not self.dtype.is_floating_point:
            if not torch.equal(self.fetch().cpu(), values):
                raise InputError(f"'{self.name}' has integers, which cannot be changed")
            return
        # Where a weight has not changed, its master keeps the bits that the weight lacks.
        master = self.read(Field.master)
        unchanged = master.to(self.dtype) == values
        if not unchanged.all():
            self.write(Field.master, torch.where(unchanged, master, values))

    def surrender(self) -> torch.Tensor:
        return self.read(Field.master) if self.dtype.is_floating_point else self.fetch()

    def unpin(self) -> None:
        super().unpin()
        self.version = self.parameter._version
        self._point()
