"""zero.Init and GatheredParameters."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from itertools import count
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.modules import module as module_hooks

from .._core import InputError
from .._interop import config_from, torch_type
from .._weights import Holder, holder_of, set_holder
from .._world import broadcast, world
from .comm import get_accelerator, get_local_rank, init_distributed
from .errors import Unsupported

_numbers = count()


class ZeroParamStatus(Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def mark_sharded(holder: Holder, gathered: bool = False) -> None:
    """Gives the parameter the attributes by which libraries know one of stage 3's."""
    status = ZeroParamStatus.AVAILABLE if gathered else ZeroParamStatus.NOT_AVAILABLE
    members = vars(holder.parameter)
    members.setdefault("ds_id", next(_numbers))
    members.update(ds_shape=holder.shape, ds_numel=holder.shape.numel(), ds_status=status)


class _Parked(Holder):
    """Until there is an engine to shard it, each parameter lies whole in one rank's host memory."""

    def __init__(self, parameter: nn.Parameter, dtype: torch.dtype, keeper: int) -> None:
        super().__init__(parameter, parameter.shape, dtype)
        self._keeper = keeper
        self._device = torch.device(get_accelerator().current_device_name())
        values = parameter.detach().to("cpu", dtype).contiguous()
        broadcast(values, 0)
        self.store(values)
        self.unpin()
        set_holder(self)
        mark_sharded(self)

    def fetch(self) -> torch.Tensor:
        values = self._values
        copy = values.clone() if values is not None else self._empty(self.shape)
        broadcast(copy, self._keeper)
        return copy.to(self._device)

    def store(self, values: torch.Tensor) -> None:
        kept = world().rank() == self._keeper
        self._values = values.to("cpu", self.dtype).contiguous() if kept else None

    def surrender(self) -> torch.Tensor:
        values, self._values = self.fetch(), None
        return values

    def unpin(self) -> None:
        super().unpin()
        self.parameter.data = self._empty((0,)).to(self._device)

    def _empty(self, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(shape, dtype=self.dtype, device="cpu")


class Init:
    """Spreads parameters over the ranks as modules are made, with the values that rank 0 drew."""

    def __init__(
        self,
        module: nn.Module | None = None,
        *,
        config_dict_or_path: Any = None,
        config: Any = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        remote_device: str | None = None,
        pin_memory: bool = False,
        mem_efficient_linear: bool = True,
        **others: Any,
    ) -> None:
        """`remote_device` and `pin_memory` are left to the engine's `offload_param`."""
        self._enabled = enabled
        if not enabled:
            return
        for name, value in others.items():
            if value not in (None, False):
                raise Unsupported(f"zero.Init({name}=...)")
        source = config_dict_or_path or config
        self._dtype = dtype or (torch_type(config_from(source).dtype()) if source else None)
        init_distributed()
        if torch.cuda.is_available():
            torch.cuda.set_device(get_local_rank())
        self._loads = [0] * world().size()
        if module is not None:
            self._park(module.parameters())

    def __enter__(self) -> None:
        self._undo = ExitStack()
        self._made: list[nn.Parameter] = []
        if not self._enabled:
            return
        # A module is complete when it becomes another's child. The outermost never does.
        self._undo.enter_context(
            module_hooks.register_module_module_registration_hook(
                lambda _parent, _name, child: self._park(child.parameters() if child else ())
            )
        )
        self._undo.enter_context(
            module_hooks.register_module_parameter_registration_hook(
                lambda _module, _name, parameter: self._made.append(parameter)
            )
        )
        self._undo.enter_context(patch.object(nn.Module, "apply", _apply_gathered))

    def __exit__(self, error: object, *_: object) -> None:
        self._undo.close()
        if error is None and self._enabled:
            self._park(self._made)
        self._made.clear()

    def _park(self, parameters: Iterable[nn.Parameter]) -> None:
        for each in parameters:
            if each.is_floating_point() and not each.is_meta and holder_of(each) is None:
                keeper = self._loads.index(min(self._loads))
                self._loads[keeper] += each.numel()
                _Parked(each, self._dtype or each.dtype, keeper)


def _apply_gathered(module: nn.Module, function: Callable[[nn.Module], None]) -> nn.Module:
    """Module.apply(), which is how most models set their initial values."""
    for child in module.children():
        child.apply(function)
    with GatheredParameters(module.parameters(recurse=False), modifier_rank=0):
        function(module)
    return module


@contextmanager
def GatheredParameters(
    params: Any, modifier_rank: int | None = None, fwd_module: object = None, enabled: bool = True
) -> Iterator[None]:
    """Each rank gets copies of its own, since a host's ranks may share the engine's weights."""
    listed = [params] if isinstance(params, torch.Tensor) else params or ()
    # The ranks may list them in different orders, as a set does.
    numbered = {
        each.ds_id: holder_of(each) for each in listed if enabled and hasattr(each, "ds_id")
    }
    holders = [holder for _, holder in sorted(numbered.items()) if holder]
    with ExitStack() as pins:
        for holder in holders:
            if not holder.pinned:
                holder.pin()
                pins.callback(holder.unpin)
        yield
        for holder in holders if modifier_rank is not None else ():
            values = holder.parameter.data
            if values.shape != holder.shape:
                raise InputError(f"a gathered parameter of {list(holder.shape)} changed its shape")
            broadcast(values, modifier_rank or 0)
            holder.store(values)


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """No unit will lie within these modules."""
    classes = list(leaf_module_classes)
    found = [
        module
        for module in model.modules()
        if any(base in classes or base.__name__ in classes for base in type(module).__mro__)
    ]
    if not found and raise_if_not_found:
        raise ValueError(f"the model has no module of the classes {classes}")
    for module in found:
        vars(module)["_z3_leaf"] = True
    return found
