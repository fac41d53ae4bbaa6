"""deepspeed.initialize() and its engine."""

import json
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, DistributedSampler

from .._attachment import Attachment, backward
from .._core import Config, DType, InputError
from .._interop import config_from, torch_type
from .._world import together, world
from . import checkpoints, heap
from .comm import get_local_rank, init_distributed
from .errors import Unsupported, UnsupportedName
from .optimizers import ConfigSchedule, EngineOptimizer, describe_rule
from .zero import mark_sharded


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int | None = None,
    mpu: object = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: Any = None,
    mesh_param: object = None,
    config_params: Any = None,
) -> tuple["DeepSpeedEngine", Any, Any, Any]:
    if mpu is not None or mesh_param is not None:
        raise Unsupported("model parallelism through mpu or mesh_param")
    sources = [config, config_params, getattr(args, "deepspeed_config", None)]
    source = next((each for each in sources if each is not None), None)
    if model is None or source is None:
        raise InputError("initialize() needs a model and a config")
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise InputError(
                f"'{name}' is on the meta device, and has no values; build the model within "
                "zero.Init, or give its weights to zerort.Trainer"
            )
    init_distributed(distributed_port=distributed_port)
    if world().size() != torch.distributed.get_world_size():
        raise InputError("torch.distributed was started with other ranks after zerort had joined")
    engine = DeepSpeedEngine(model, source, optimizer, model_parameters, lr_scheduler)
    heap.release_freed_memory()
    loader = None
    if training_data is not None:
        loader = DataLoader(
            training_data,
            engine.train_micro_batch_size_per_gpu(),
            sampler=DistributedSampler(training_data),
            collate_fn=collate_fn,
            drop_last=bool(engine.config.get("dataloader_drop_last")),
        )
    engine.training_dataloader = loader
    return engine, engine.optimizer, loader, engine.lr_scheduler


def _batch_sizes(config: Config, ranks: int) -> tuple[int, int]:
    """The micro-batch size and the accumulation steps. DeepSpeed's loops have no idle ranks."""
    size, count = config.batch_sizes(ranks)
    if count % ranks:
        raise InputError(
            f"train_batch_size is {size * count}; it must be train_micro_batch_size_per_gpu x "
            f"gradient_accumulation_steps x {ranks} ranks"
        )
    return size, count // ranks


class DeepSpeedEngine(nn.Module):
    """To the C++ engine, all of a rank's backward passes up to a boundary are one micro-batch.

    It then averages over the ranks alone, and a window may be of any length, as in DeepSpeed.
    """

    def __init__(
        self, model: nn.Module, source: Any, client: Any, parameters: Any, lr_scheduler: Any
    ) -> None:
        super().__init__()
        self.module = model
        config = config_from(source)
        self.config = source if isinstance(source, Mapping) else _as_dictionary(source)
        self.global_rank, self.world_size = world().rank(), world().size()
        self.local_rank = get_local_rank()
        self.micro_steps = 0
        self._boundary: bool | None = None
        self._grad_norm: float | None = None
        self._config = config
        self._destroyed = False

        if client is not None and not isinstance(client, torch.optim.Optimizer):
            client = client(model.parameters() if parameters is None else parameters)
        if client is not None:
            config.set("optimizer", describe_rule(client))
        if lr_scheduler is not None:
            config.set("scheduler", "null")
        self._micro_batch_size, self._accumulation = _batch_sizes(config, self.world_size)
        config.set("train_batch_size", "null")
        config.set("gradient_accumulation_steps", "1")
        config.set(
            "train_micro_batch_size_per_gpu", str(self._micro_batch_size * self._accumulation)
        )

        self.optimizer = None
        if client is not None or self.config.get("optimizer"):
            chosen = model.parameters() if parameters is None else parameters
            self.optimizer = EngineOptimizer(config, self.config, chosen, client)
            if strangers := set(self.optimizer.parameters()) - set(model.parameters()):
                raise InputError(
                    f"the optimizer has {len(strangers)} of its parameters from outside the model; "
                    "register them in the module, and make the optimizer after any is replaced"
                )

        self._attached = Attachment(
            model,
            config,
            on_gpu=torch.cuda.is_available(),
            dtype=torch_type(config.dtype()),
            trained=self.optimizer.parameters() if self.optimizer else [],
        )
        self._attached.before_gradient_access = self._finish_early
        self.device = self._attached.device
        for weight in self._attached.weights.values() if config.stage() == 3 else ():
            mark_sharded(weight, gathered=weight.outside)

        self.lr_scheduler = lr_scheduler
        if self.optimizer:
            self.optimizer.join(self._attached)
            if callable(lr_scheduler):
                self.lr_scheduler = lr_scheduler(self.optimizer.optimizer)
            elif config.get("scheduler.type"):
                self.lr_scheduler = ConfigSchedule(self.optimizer)

    def __getattr__(self, name: str) -> Any:
        module = super().__getattr__("module")
        if name == "module":
            return module
        if not hasattr(module, name):
            raise UnsupportedName(f"the engine's '{name}', which the module lacks too")
        return getattr(module, name)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if self.fp16_enabled() and self.config["fp16"].get("auto_cast"):
            inputs = tree_map_only(torch.Tensor, _floats_to_half, inputs)
        return self.module(*inputs, **named)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        self._optimizer_for("backward()")
        if scale_wrt_gas and self._accumulation > 1:
            loss = loss.float() / self._accumulation
        backward(loss, [self._attached], retain_graph)
        return loss

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        optimizer = self._optimizer_for("step()")
        boundary = self.is_gradient_accumulation_boundary()
        self.micro_steps += 1
        if not boundary:
            return
        if not self._attached.awaits_update:
            self._attached.finish_gradients()
        optimizer.send_groups()
        result = self._attached.apply()
        self._grad_norm, optimizer.overflow = result.grad_norm, result.skipped
        optimizer.follow_schedule()
        if self._steps_a_scheduler() and not result.skipped:
            self.lr_scheduler.step(**(lr_kwargs or {}))

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self.optimizer:
            self.optimizer.zero_grad()

    def _optimizer_for(self, call: str) -> EngineOptimizer:
        if self._destroyed:
            raise InputError(f"{call} came after the engine's destroy()")
        if self.optimizer is None:
            raise InputError(f"{call} needs an optimizer, in the config or given to initialize()")
        return self.optimizer

    def _steps_a_scheduler(self) -> bool:
        return self.lr_scheduler is not None and not isinstance(self.lr_scheduler, ConfigSchedule)

    def _finish_early(self) -> None:
        if not self.is_gradient_accumulation_boundary():
            raise Unsupported("access to gradients before a window's last backward()")
        if not self._attached.awaits_update:
            if not self._attached.ran_backward:
                raise InputError("gradients exist only between backward() and step()")
            self._attached.finish_gradients()

    def is_gradient_accumulation_boundary(self) -> bool:
        if self._boundary is not None:
            return self._boundary
        return (self.micro_steps + 1) % self._accumulation == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._boundary = bool(is_boundary)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Below stage 2 the engine reduces only at a boundary, so there is nothing to put off."""
        if self._config.stage() > 1:
            raise InputError(f"no_sync() cannot be used at stage {self._config.stage()}")
        yield

    def destroy(self) -> None:
        """The module keeps the engine's weights until it goes, or is given to another engine."""
        self.optimizer = self.lr_scheduler = None
        self._destroyed = True

    @property
    def global_steps(self) -> int:
        return self._attached.engine.progress().steps

    @property
    def skipped_steps(self) -> int:
        return self._attached.engine.progress().skipped_steps

    @property
    def global_samples(self) -> int:
        return self._attached.engine.samples()

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def get_global_grad_norm(self) -> float | None:
        return self._grad_norm

    def train_batch_size(self) -> int:
        return self._micro_batch_size * self._accumulation * self.world_size

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        return self._accumulation

    def zero_optimization_stage(self) -> int:
        return self._config.stage()

    def fp16_enabled(self) -> bool:
        return self._config.dtype() is DType.float16

    def bfloat16_enabled(self) -> bool:
        return self._config.dtype() is DType.bfloat16

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        block = self.config.get("zero_optimization", {})
        names = ("gather_16bit_weights_on_model_save", "gather_fp16_weights_on_model_save")
        return any(block.get(prefix + name) is True for name in names for prefix in ("stage3_", ""))

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """Rank 0 gets the state dict, on the host."""
        copies: dict[torch.Tensor, torch.Tensor] = {}
        for unit in self._attached.units:
            with self._attached.open(unit):
                for weight in unit.weights if self.global_rank == 0 else ():
                    if weight.requires_grad or not exclude_frozen_parameters:
                        copies[weight.parameter] = weight.parameter.detach().to("cpu", copy=True)
        if self.global_rank != 0:
            return None
        state = {}
        for name, value in self.module.state_dict(keep_vars=True).items():
            if not isinstance(value, nn.Parameter):
                state[name] = value.cpu() if isinstance(value, torch.Tensor) else value
            elif value in copies:
                state[name] = copies[value]
        return state

    def save_16bit_model(
        self,
        save_dir: str,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        if self._config.stage() == 3 and not self.zero_gather_16bit_weights_on_model_save():
            warnings.warn("nothing was saved: stage3_gather_16bit_weights_on_model_save is off")
            return False
        state = self._zero3_consolidated_16bit_state_dict(exclude_frozen_parameters)
        with together("saving the model"):
            if state is not None:
                Path(save_dir).mkdir(parents=True, exist_ok=True)
                torch.save(state, Path(save_dir, save_filename))
        return True

    def save_checkpoint(
        self,
        save_dir: str,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        if self._attached.has_gradients():
            raise InputError(
                "save_checkpoint() came between backward() and its update; save after a step() "
                "that ends a window of gradient accumulation"
            )
        groups = self.optimizer.param_groups if self.optimizer else []
        state = checkpoints.LoopState(
            clients=[dict(client_state or {})],
            scheduler=self.lr_scheduler.state_dict() if self._steps_a_scheduler() else None,
            groups=checkpoints.settings_by_name(self._attached, groups),
        )
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        checkpoints.save(
            self._attached, Path(save_dir), name, state, save_latest, exclude_frozen_parameters
        )
        return True

    def load_checkpoint(
        self,
        load_dir: str,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        if self._attached.has_gradients():
            raise InputError("load_checkpoint() came between backward() and its update")
        folder = checkpoints.find(Path(load_dir), tag)
        if folder is None:
            return None, None
        whole = load_optimizer_states and not load_module_only and self.optimizer is not None
        counts = not load_module_only
        # The config's schedule goes by the count of steps, so neither can restart alone.
        if (
            counts
            and isinstance(self.lr_scheduler, ConfigSchedule)
            and not load_lr_scheduler_states
        ):
            if whole:
                raise Unsupported("restarting the config's schedule with the optimizer's state")
            warnings.warn("the step count is not loaded, because the config's schedule is not")
            counts = False
        state = checkpoints.load(
            self._attached,
            folder,
            strict=load_module_strict,
            with_optimizer=whole,
            with_counts=counts,
        )
        self.micro_steps = self.global_steps * self._accumulation
        if whole and self.optimizer:
            for group in self.optimizer.param_groups:
                for parameter in group["params"]:
                    group.update(state.groups.get(self._attached.weight(parameter).name, {}))
        if self.optimizer:
            self.optimizer.follow_schedule()
        wanted = load_lr_scheduler_states and not load_module_only
        if wanted and self._steps_a_scheduler() and state.scheduler is not None:
            self.lr_scheduler.load_state_dict(state.scheduler)
        return str(folder), state.clients[self.global_rank % len(state.clients)]


def _as_dictionary(file: str) -> dict[str, Any]:
    try:
        return dict(json.loads(Path(file).read_bytes()))
    except ValueError as error:
        raise Unsupported(f"a config that is not plain JSON, as {file} is not: {error}") from None


def _floats_to_half(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor
