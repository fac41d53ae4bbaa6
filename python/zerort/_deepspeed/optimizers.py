"""Optimizers and schedules, which here only carry settings to the engine and back."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from .._attachment import Attachment
from .._core import Config, InputError
from .errors import Unsupported

SCHEDULES = ["LRRangeTest", "OneCycle", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]
#: What each group may have a value of its own for, at each update.
LIVE_KEYS = ("lr", "weight_decay", "betas", "momentum", "eps")
#: What chooses the rule, and so must be the same in all groups.
_FIXED_KEYS = """amsgrad bias_correction dampening initial_accumulator_value lr_decay maximize
    nesterov""".split()


def _refuse_step(*_: object, **__: object) -> NoReturn:
    raise InputError("the engine makes the updates; call its step(), and not the optimizer's")


def _refuse_state_dict(*_: object) -> NoReturn:
    raise Unsupported("the optimizer's state_dict(); use the engine's save_checkpoint()")


def _refuse_load_state_dict(*_: object) -> NoReturn:
    raise Unsupported("the optimizer's load_state_dict(); use the engine's load_checkpoint()")


class FusedAdam(Optimizer):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        live = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, live | {"bias_correction": bias_correction, "amsgrad": amsgrad})
        self.adam_w_mode = adam_w_mode

    def step(self, closure: Any = None) -> NoReturn:
        raise Unsupported(f"{type(self).__name__} by itself; give it to initialize()")


class DeepSpeedCPUAdam(FusedAdam):
    def __init__(
        self,
        model_params: Iterable[Any],
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        super().__init__(
            model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad
        )


def describe_rule(client: Optimizer) -> str:
    """The config's `optimizer` block for a program's own optimizer."""
    kind = type(client)
    first = client.param_groups[0]
    params = {key: first[key] for key in (*LIVE_KEYS, *_FIXED_KEYS) if key in first}
    for key in (*_FIXED_KEYS, "decoupled_weight_decay"):
        if any(group.get(key) != first.get(key) for group in client.param_groups):
            raise Unsupported(f"parameter groups that differ in '{key}'")
    if kind in (FusedAdam, DeepSpeedCPUAdam):
        name, params["adam_w_mode"] = "Adam", vars(client)["adam_w_mode"]
    elif kind is torch.optim.Adam:
        name, params["adam_w_mode"] = "Adam", first["decoupled_weight_decay"]
    elif kind in (torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad):
        name = kind.__name__
    else:
        raise Unsupported(
            f"the optimizer {kind.__module__}.{kind.__name__}; it has PyTorch's Adam, AdamW, SGD "
            "and Adagrad, FusedAdam, DeepSpeedCPUAdam, and those that a config can name"
        )
    if any(state.get("step", 1) for state in client.state.values() if state):
        raise Unsupported("an optimizer that has already taken steps")
    return json.dumps({"type": name, "params": params}, default=float)


class EngineOptimizer(Optimizer):
    """Its param_groups are live: the engine reads them before each update."""

    def __init__(
        self,
        config: Config,
        written: Mapping[str, Any],
        parameters: Iterable[Any],
        client: Optimizer | None,
    ) -> None:
        """`written` is the config as the program gave it, without the defaults."""
        texts = {key: config.get(f"optimizer.params.{key}") for key in LIVE_KEYS}
        self._configured = {key: json.loads(text) for key, text in texts.items() if text}
        super().__init__(client.param_groups if client else parameters, dict(self._configured))
        self.optimizer = client or self
        self.overflow = False
        self._scheduled = (config.get("scheduler.type") or "").lower()
        if client:
            self.param_groups = client.param_groups
        self._floor, self._ratios = self._spread_of_rates(config, written)

    def _spread_of_rates(
        self, config: Config, written: Mapping[str, Any]
    ) -> tuple[float, list[float]]:
        """Where warm-up starts, and each group's rise as a multiple of the engine's.

        Two of DeepSpeed's schedules rise to each group's own rate. The rest give all the same.
        """
        alike = 0.0, [1.0] * len(self.param_groups)
        given = (written.get("scheduler") or {}).get("params") or {}
        if self._scheduled == "warmupcosinelr":
            floor = 0.0
        elif self._scheduled == "warmuplr" and given.get("warmup_max_lr") in (None, "auto"):
            floor = float(config.get("scheduler.params.warmup_min_lr") or 0)
        else:
            return alike
        peak, peaks = self._configured["lr"], [float(group["lr"]) for group in self.param_groups]
        if all(each == peak for each in peaks):
            return alike
        if peak == floor:
            raise Unsupported(f"groups' own rates under a warm-up from {floor} to the same rate")
        return floor, [(each - floor) / (peak - floor) for each in peaks]

    def parameters(self) -> list[torch.Tensor]:
        return [each for group in self.param_groups for each in group["params"]]

    def join(self, attached: Attachment) -> None:
        self._attached = attached
        for each in {self, self.optimizer}:
            each.register_state_dict_pre_hook(_refuse_state_dict)
            each.register_load_state_dict_pre_hook(_refuse_load_state_dict)
        if self.optimizer is not self:
            self.optimizer.register_step_pre_hook(_refuse_step)
            self.optimizer.zero_grad = self.zero_grad  # type: ignore[method-assign]
        self.follow_schedule()
        self.send_groups()
        # Or PyTorch's schedulers would warn that they were stepped before the optimizer.
        self.__dict__["_opt_called"] = self.optimizer.__dict__["_opt_called"] = True

    def follow_schedule(self) -> None:
        """A schedule in the config is the engine's, and the groups only show its rate."""
        if self._scheduled:
            rate = self._attached.engine.learning_rate()
            for group, ratio in zip(self.param_groups, self._ratios, strict=True):
                group["lr"] = max(0.0, rate * ratio + self._floor * (1 - ratio))

    def send_groups(self) -> None:
        engine = self._attached.engine
        if not self._scheduled:
            engine.set_learning_rate(float(self.param_groups[0]["lr"]))
        usual = self._configured | {"lr": engine.learning_rate()}
        for group in self.param_groups:
            # A value that is the config's is left to it, since a schedule may move it.
            values = {key: _plain(group[key]) for key in LIVE_KEYS if key in group}
            own = {key: value for key, value in values.items() if value != usual.get(key)}
            beta1, beta2 = own.get("betas", (own.get("momentum"), None))
            handles = [self._attached.weight(each).handle for each in group["params"]]
            engine.set_group(
                handles, own.get("lr"), own.get("weight_decay"), beta1, beta2, own.get("eps")
            )

    @property
    def loss_scale(self) -> float:
        return self._attached.engine.loss_scale()

    cur_scale = loss_scale

    def step(self, closure: Any = None) -> NoReturn:
        _refuse_step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """After an update there is nothing to clear, and before it the sums are the engine's."""
        if self._attached.has_gradients():
            raise Unsupported(
                "zero_grad() between a backward() and its update; leave the call out, since the "
                "engine's step() clears the gradients"
            )


def _plain(value: Any) -> Any:
    return [float(each) for each in value] if isinstance(value, (list, tuple)) else float(value)


class ConfigSchedule:
    """The config's schedule, which the engine advances and saves."""

    def __init__(self, optimizer: EngineOptimizer) -> None:
        self.optimizer = optimizer

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    get_lr = get_last_lr

    def step(self, *_: object) -> NoReturn:
        raise Unsupported("stepping the config's schedule by hand; the engine's step() does that")
