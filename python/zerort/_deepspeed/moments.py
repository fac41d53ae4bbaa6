"""What PyTorch's and DeepSpeed's optimizers call their state."""

from typing import Any

from .._core import Config, Field

#: The first moment, and then the second. A rule that is not listed keeps what AdamW does.
_NAMES = {
    "adamw": ["exp_avg", "exp_avg_sq"],
    "lion": ["exp_avg"],
    "sgd": ["momentum_buffer"],
    "adagrad": ["sum"],
}
MOMENTS = {
    name: field
    for names in _NAMES.values()
    for name, field in zip(names, (Field.first_moment, Field.second_moment), strict=False)
}


def moments_of(config: Config) -> list[str]:
    rule = (config.get("optimizer.type") or "").lower()
    if rule == "sgd" and not float(config.get("optimizer.params.momentum") or 0):
        return []
    return _NAMES.get(rule, _NAMES["adamw"])


def optimizer_with(moments: list[str]) -> dict[str, Any]:
    """An `optimizer` block whose rule keeps these."""
    rule = next((rule for rule, names in _NAMES.items() if names == moments), "sgd")
    return {"type": rule, "params": {"momentum": 0.9} if rule == "sgd" and moments else {}}
