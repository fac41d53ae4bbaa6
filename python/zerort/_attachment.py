"""A module joined to an engine by hooks. Both zerort's API and DeepSpeed's stand on this."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast
from weakref import WeakSet

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from . import _core
from ._backward import BackwardPass, run_backward
from ._core import Field, InputError
from ._declaration import Declaration, Initializer, find_units
from ._interop import current_stream, torch_type
from ._tape import Tape, Visit, next_node_number
from ._weights import Unit, Weight, holder_of
from ._world import broadcast, world

#: A loss may pass through any of these.
_attached: WeakSet[Attachment] = WeakSet()
_BUFFER_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class OpenScope:
    """One of the engine's scopes, with its weights showing in the module."""

    def __init__(self, scope: _core.Scope, weights: Collection[Weight]) -> None:
        self._scope = scope
        self._weights = weights
        for weight in weights:
            weight.show()

    def close(self) -> None:
        for weight in self._weights:
            weight.hide()
        self._scope.close()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.close()


class Attachment:
    def __init__(
        self,
        module: nn.Module,
        config: _core.Config,
        *,
        on_gpu: bool,
        dtype: torch.dtype | None,
        units: Iterable[nn.Module] | None = None,
        trained: Collection[torch.Tensor] | None = None,
        init: Initializer | None = None,
    ) -> None:
        """Collective. Without `dtype` parameters keep their types. Only `trained` are updated."""
        if config.tensor_parallel_size() > 1:
            raise InputError("tensor_parallel.autotp_size is not implemented for Python modules")
        for name, buffer in module.named_buffers():
            if buffer.is_meta:
                raise InputError(f"the buffer '{name}' is on the meta device; give it its values")
        self.module = module
        self.config = config
        self.stage = config.stage()
        self.device = _choose_device(module, on_gpu)
        chosen = list(find_units(module) if units is None else units)
        declared = Declaration(module, chosen, dtype, trained, init)
        self.engine = _core.Engine(world(), config, declared.model, on_gpu)
        declared.drop_initial_values()

        self.units = declared.units
        self.weights = declared.weights
        self.tape = Tape()
        self.ran_backward = False
        #: Between finish_gradients() at a boundary and apply().
        self.awaits_update = False
        #: For an API whose programs read gradients without finishing them first.
        self.before_gradient_access: Callable[[], None] = lambda: None
        self._hooks: list[Any] = []
        self._retired = False
        self._whole_model_scopes = 0
        self._take_over(declared)
        self._prepare_buffers(config)
        self._attach()
        _attached.add(self)

    def _take_over(self, declared: Declaration) -> None:
        for weight, holder in declared.earlier_holders.items():
            if weight.dtype.is_floating_point:
                weight.owner = self
                weight.write(Field.master, holder.surrender())
            if isinstance(holder, Weight):
                holder.owner._retire()

    def _retire(self) -> None:
        self._retired = True
        _attached.discard(self)
        while self._hooks:
            self._hooks.pop().remove()

    def _prepare_buffers(self, config: _core.Config) -> None:
        chosen = _BUFFER_TYPES.get((config.get("data_types.buffer_dtype") or "").lower())
        for module in self.module.modules():
            for name, buffer in module.named_buffers(recurse=False):
                dtype = chosen
                # These kernels want their statistics in the type of their parameters.
                if not chosen and isinstance(module, nn.modules.batchnorm._NormBase):
                    dtype = self.weights[module.weight].dtype if module.affine else None
                buffer.data = buffer.to(self.device, dtype if buffer.is_floating_point() else None)
                if name not in module._non_persistent_buffers_set:
                    broadcast(buffer, 0)

    def _attach(self) -> None:
        for weight in self.weights.values():
            weight.attach(self)
            if weight.dtype.is_floating_point:
                parameter = weight.parameter.requires_grad_()  # Or it would take no hook.
                self._hooks.append(parameter.register_post_accumulate_grad_hook(_accumulated))
                parameter.requires_grad_(weight.requires_grad)

        sharded = self.stage == 3
        self._standing_scopes = [
            self.open(unit) for unit in self.units if not sharded or unit.module is None
        ]
        #: The weights that get no backward scope at stage 3.
        self.standing = [each for each in self.weights.values() if sharded and each.outside]
        for weight in self.standing:
            self.engine.expect_gradient(weight.handle, 0)
        for unit in self.units:
            if unit.module is not None:
                self._watch(unit, unit.module)
        for module in self.module.modules() if sharded else ():
            if module._parameters:
                self._hooks.append(module.register_state_dict_post_hook(_copy_gathered))
        if sharded and all(unit.module is None for unit in self.units) and world().rank() == 0:
            warnings.warn("the module has no units, so stage 3 keeps all weights gathered")

    def _watch(self, unit: Unit, module: nn.Module) -> None:
        calls: list[tuple[OpenScope | None, Visit | None, int]] = []

        # Closures, since a deep copy of the module would copy the object behind a bound method.
        def enter(called: nn.Module, _inputs: object) -> None:
            if called is not module:
                return
            calls.append((None, None, next_node_number()))
            # Then a rank may be running alone, or be recomputing what its peers do not.
            held = self.stage == 3 and self._held_open(unit)
            scope = self.open(unit) if self.stage == 3 and not held else None
            visit = None if held or BackwardPass.current else self.tape.enter(unit)
            calls[-1] = (scope, visit, next_node_number())

        def leave(called: nn.Module, _inputs: object, outputs: object) -> object:
            if called is not module or not calls:
                return outputs
            scope, visit, first = calls.pop()
            try:
                if self.stage == 3:
                    outputs = _without_views(unit, outputs)
            finally:
                if visit:
                    self.tape.leave(visit)
                if scope:
                    scope.close()
            if self.stage == 3 and torch.is_grad_enabled():
                _guard(unit, outputs, first)
            return outputs

        self._hooks.append(module.register_forward_pre_hook(enter, prepend=True))
        self._hooks.append(module.register_forward_hook(leave, always_call=True))

    def _held_open(self, unit: Unit) -> bool:
        if BackwardPass.current:
            return unit.readable()
        return self._whole_model_scopes > 0 or all(weight.pinned for weight in unit.weights)

    def stream(self) -> int:
        return current_stream(self.device)

    def open(self, unit: Unit, backward: bool = False) -> OpenScope:
        """Collective at stage 3."""
        return OpenScope(self.engine.open(unit.handle, backward, self.stream()), unit.weights)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Collective at stage 3. The whole model, so that one rank can run it alone."""
        with OpenScope(self.engine.open(None, False, self.stream()), self.weights.values()):
            self._whole_model_scopes += 1
            try:
                yield
            finally:
                self._whole_model_scopes -= 1

    def weight(self, parameter: torch.Tensor) -> Weight:
        if parameter not in self.weights:
            raise InputError("a tensor was given that is not one of the module's parameters")
        return self.weights[parameter]

    def trainable(self) -> list[Weight]:
        return [weight for weight in self.weights.values() if not weight.frozen]

    def check_module(self) -> None:
        """Raises InputError if the program has changed the module behind the engine's back."""
        if self._retired:
            raise InputError("the module has since been given to another engine")
        for name, parameter in self.module.named_parameters():
            if weight := self.weights.get(parameter):
                weight.check_untouched()
            elif parameter.requires_grad and holder_of(parameter) is None:
                raise InputError(f"'{name}' was added or replaced after training began")

    def has_gradients(self) -> bool:
        """Whether a backward pass has come since the last micro-batch or update ended."""
        return self.ran_backward or self.awaits_update

    def weights_changed(self) -> None:
        for weight in self.weights.values():
            weight.invalidate_graphs()

    def finish_gradients(self, force_boundary: bool = False, tokens: int | None = None) -> bool:
        """Collective. Ends the micro-batch, and says whether apply() must follow."""
        if not self.ran_backward:
            # The tape may have only the start of the pass, so the engine plays the rest.
            self.tape.stop_waiting()
            self.engine.fail_step(
                "step() came with no backward() before it; did the forward raise?"
            )
        self.ran_backward = False
        norm = self.engine.finish_gradients(force_boundary, tokens, self.stream())
        self.awaits_update = norm is not None
        return self.awaits_update

    def apply(self) -> _core.StepResult:
        """Collective."""
        self.awaits_update = False
        result = self.engine.apply(self.stream())
        if not result.skipped:
            for weight in self.trainable():
                weight.invalidate_graphs()
        return result


def backward(
    loss: torch.Tensor | None, takers: Sequence[Attachment], retain_graph: bool = False
) -> None:
    """Collective. Only `takers` get gradients, whatever other modules the loss passes through."""
    run_backward(loss, takers, _attached, retain_graph)


def common_type(module: nn.Module, config: _core.Config) -> torch.dtype | None:
    """The config's type, unless the module mixes types, which it then keeps."""
    types = {each.dtype for each in module.parameters() if each.is_floating_point()}
    return torch_type(config.dtype()) if len(types) == 1 else None


def _choose_device(module: nn.Module, on_gpu: bool) -> torch.device:
    if not on_gpu:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise InputError("zerort.device is cuda, but PyTorch finds no GPU")
    own = torch.device("cuda", world().local_rank() % torch.cuda.device_count())
    device = next((each.device for each in module.parameters() if each.is_cuda), own)
    torch.cuda.set_device(device)
    return device


def _accumulated(parameter: torch.Tensor) -> None:
    # Found by way of the parameter, since the garbage collector cannot see what a hook holds.
    weight = cast(Weight, holder_of(parameter))
    if BackwardPass.current:
        return BackwardPass.current.accumulated(weight)
    parameter.grad = None
    if not weight.frozen:
        raise InputError(
            f"'{weight.name}' got a gradient from loss.backward(); call the trainer's or the "
            "engine's backward(loss) in its place"
        )


def _without_views(unit: Unit, outputs: object) -> object:
    """Copies the outputs that lie in the unit's weights, whose memory is about to be reused."""

    def is_view(output: object) -> bool:
        return isinstance(output, torch.Tensor) and any(w.lends_to(output) for w in unit.weights)

    if not any(map(is_view, tree_leaves(outputs))):
        return outputs
    return tree_map_only(is_view, torch.clone, outputs)


def _copy_gathered(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """Lets a state dict outlast the scope that it was taken in."""
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        weight, value = holder_of(parameter), state.get(prefix + name)
        detached = isinstance(value, torch.Tensor) and value is not parameter
        if detached and isinstance(weight, Weight) and weight.lends_to(state[prefix + name]):
            state[prefix + name] = state[prefix + name].clone()


def _guard(unit: Unit, outputs: object, first_node: int) -> None:
    """Stops a backward pass that would read the unit's weights when they are not there."""

    def check(node: int, _gradients: object) -> None:
        if BackwardPass.current:
            BackwardPass.current.advance_to(node)
        if not unit.readable():
            raise InputError(
                f"autograd has reached '{unit.name}', which is not gathered. Call the trainer's or "
                "the engine's backward(loss); for autograd.grad(), or after a forward pass with "
                "gathered weights, keep them gathered until that is done"
            )

    for output in tree_leaves(outputs):
        node = output.grad_fn if isinstance(output, torch.Tensor) else None
        if node is not None and node._sequence_nr() >= first_node:
            node.register_prehook(partial(check, node._sequence_nr()))
