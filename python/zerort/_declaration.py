"""Describes a module to the engine: its units, parameters and buffers."""

import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import nn

from . import _core
from ._core import InputError
from ._interop import array, engine_type
from ._weights import Holder, Unit, Weight, holder_of

Initializer = Callable[[str, torch.Tensor], object]


def find_units(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost entries of lists and sequences, which are usually a network's blocks."""
    for name, child in module.named_children():
        # Ranks call different experts, and must all gather the same units.
        if "expert" in name.lower() or getattr(module, "_z3_leaf", False):
            continue
        listed = isinstance(module, (nn.ModuleList, nn.Sequential))
        callable_ = type(child).forward is not nn.Module.forward
        if callable_ and (listed or getattr(child, "_z3_leaf", False)):
            yield child
        else:
            yield from find_units(child)


class Declaration:
    """The engine's model of a module. Making it changes nothing in the module."""

    def __init__(
        self,
        module: nn.Module,
        units: Collection[nn.Module],
        dtype: torch.dtype | None,
        trained: Collection[torch.Tensor] | None,
        init: Initializer | None,
    ) -> None:
        self.model = _core.Model()
        self.units: list[Unit] = []
        self.weights: dict[torch.Tensor, Weight] = {}
        #: Those that have something else than the module keeping their values.
        self.earlier_holders: dict[Weight, Holder] = {}
        self._chosen: dict[nn.Module, Unit | None] = dict.fromkeys(units)
        self._dtype = dtype
        self._trained = None if trained is None else set(trained)
        self._init = init
        self._sources: dict[str, torch.Tensor] = {}
        self._addresses: dict[int, str] = {}
        if strangers := set(units) - set(module.modules()):
            raise InputError(f"a unit, a {type(strangers.pop()).__name__}, is not in the module")
        self._walk(module, "", None)
        if not self.weights:
            raise InputError("the module has no parameters")

    def drop_initial_values(self) -> None:
        """The engine keeps its model for good, and the garbage collector cannot see into it."""
        self._sources.clear()

    def _walk(self, module: nn.Module, prefix: str, unit: Unit | None) -> None:
        if module in self._chosen and next(module.parameters(), None) is not None:
            unit = self._chosen[module] or self._add_unit(prefix[:-1] or "(all)", module)
            self._chosen[module] = unit
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            self._add(prefix + name, parameter, unit or self._outside())
        for name, _ in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                self.model.add_buffer(prefix + name, _locator(module, name))
        for name, child in module._modules.items():
            if child is not None:
                self._walk(child, f"{prefix}{name}.", unit)

    def _add_unit(self, name: str, module: nn.Module | None) -> Unit:
        self.units.append(Unit(name, self.model.add_unit(name), module))
        return self.units[-1]

    def _outside(self) -> Unit:
        """Each run between two units is one too, so that the engine sees the forward order."""
        if self.units and self.units[-1].module is None:
            return self.units[-1]
        return self._add_unit(f"(outside {len(self.units)})", None)

    def _add(self, name: str, parameter: nn.Parameter, unit: Unit) -> None:
        if weight := self.weights.get(parameter):
            unit.handle.tie(name, weight.handle)
        else:
            weight = self.weights[parameter] = self._declare(name, parameter, unit)
        if unit not in weight.units:
            weight.units.append(unit)
            unit.weights.append(weight)

    def _declare(self, name: str, parameter: nn.Parameter, unit: Unit) -> Weight:
        holder = holder_of(parameter)
        if type(parameter) is not nn.Parameter:
            raise InputError(f"'{name}' is a {type(parameter).__name__}; it must be a Parameter")
        floats = parameter.is_floating_point()
        dtype = self._dtype if floats and self._dtype else parameter.dtype
        shape = holder.shape if holder else parameter.shape
        frozen = not parameter.requires_grad
        frozen |= self._trained is not None and parameter not in self._trained

        if holder and not floats:
            self._sources[name] = holder.surrender()
        elif not holder and not parameter.is_meta:
            self._check_own_memory(name, parameter)
            self._sources[name] = parameter.detach()
        fill = _filler(name, self._sources, self._init if parameter.is_meta else None)
        handle = unit.handle.add(name, shape, engine_type(dtype, f"'{name}'"), frozen, fill)
        weight = Weight(name, parameter, shape, dtype, handle, frozen)
        if holder:
            self.earlier_holders[weight] = holder
        return weight

    def _check_own_memory(self, name: str, parameter: torch.Tensor) -> None:
        first = self._addresses.setdefault(parameter.data_ptr(), name)
        if first != name and parameter.numel() > 0:
            raise InputError(
                f"'{first}' and '{name}' are two parameters on the same memory; to tie them, "
                "register one under both names"
            )


def _filler(
    name: str, sources: dict[str, torch.Tensor], init: Initializer | None
) -> Callable[[Any], None] | None:
    def fill(values: Any) -> None:
        tensor = torch.from_dlpack(values)
        init(name, tensor) if init else tensor.copy_(sources.pop(name))

    return fill if init or name in sources else None


def _locator(module: nn.Module, name: str) -> Callable[[], Any]:
    owner = weakref.proxy(module)

    def locate() -> Any:
        buffer = owner.get_buffer(name)
        buffer.data = buffer.contiguous()
        return array(buffer)

    return locate
