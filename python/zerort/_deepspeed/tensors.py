"""deepspeed.utils' access to whole tensors. All of it is collective."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .._core import Field
from .._weights import Weight, holder_of
from .errors import Unsupported
from .moments import MOMENTS


def _read(param: torch.Tensor, field: Field) -> torch.Tensor | None:
    weight = holder_of(param)
    if not isinstance(weight, Weight) or weight.frozen:
        return None
    if field is Field.gradient:
        weight.owner.before_gradient_access()
    return weight.read(field).to(weight.owner.device)


def _write(param: torch.Tensor, field: Field, value: torch.Tensor) -> None:
    weight = holder_of(param)
    if not isinstance(weight, Weight):
        raise Unsupported("setting the state of a parameter that no engine has")
    if field is Field.gradient:
        weight.owner.before_gradient_access()
    weight.write(field, value)


def _moment(key: str) -> Field:
    if key not in MOMENTS:
        raise Unsupported(f"the optimizer state '{key}'")
    return MOMENTS[key]


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor | None:
    return _read(param, Field.master)


def safe_get_full_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor | None:
    return _read(param, _moment(optim_state_key))


def safe_get_full_grad(param: torch.Tensor) -> torch.Tensor | None:
    return _read(param, Field.gradient)


def safe_set_full_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    _write(param, Field.master, value)


def safe_set_full_optimizer_state(
    param: torch.Tensor, value: torch.Tensor, optim_state_key: str
) -> None:
    _write(param, _moment(optim_state_key), value)


def safe_set_full_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    _write(param, Field.gradient, value)


ACCESSORS = (
    safe_get_full_fp32_param,
    safe_get_full_optimizer_state,
    safe_get_full_grad,
    safe_set_full_fp32_param,
    safe_set_full_optimizer_state,
    safe_set_full_grad,
)


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    return tree_map_only(torch.Tensor, lambda each: each.detach().to(device, copy=True), item)
