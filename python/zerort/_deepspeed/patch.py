"""Answers `import deepspeed` in this process, from memory. Nothing is installed under that name."""

import argparse
import logging
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution, DistributionFinder
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch

from .. import _core
from . import comm, engine, heap, optimizers, tensors, zero
from .errors import UnsupportedModule, UnsupportedName

VERSION = "0.20.3+zerort"
#: These decide, as they are imported, whether there is a DeepSpeed.
_TOO_LATE = ("deepspeed", "accelerate", "transformers.integrations.deepspeed")


def patch_deepspeed() -> None:
    """Makes `import deepspeed` give zerort's engine. Call it before importing what uses that."""
    if getattr(sys.modules.get("deepspeed"), "__version__", None) == VERSION:
        return
    if early := next((name for name in _TOO_LATE if name in sys.modules), None):
        raise _core.InputError(
            f"{early} was imported before zerort.patch_deepspeed(); call that first, or start the "
            "script with `python -m zerort.run`"
        )
    for name, members in _modules().items():
        vars(_module(name)).update(members)
    sys.meta_path.insert(0, _Finder())
    os.environ.setdefault("LOCAL_RANK", "0")  # Without it, accelerate never turns to DeepSpeed.
    if not torch.cuda.is_available():
        _let_accelerate_see_cpu_ranks()
        heap.keep_freed_memory()
    if os.environ.get("RANK", "0") == "0":
        print(f"zerort {_core.__version__} stands in for DeepSpeed in this job", file=sys.stderr)


def _modules() -> dict[str, dict[str, Any]]:
    def named(*members: Any) -> dict[str, Any]:
        return {member.__name__: member for member in members}

    sharding = named(zero.Init, zero.GatheredParameters, zero.ZeroParamStatus)
    accelerator = named(comm.get_accelerator)
    return {
        "deepspeed": {"__version__": VERSION}
        | named(engine.initialize, engine.DeepSpeedEngine, comm.init_distributed)
        | named(add_config_arguments, comm.get_accelerator),
        "deepspeed.accelerator": accelerator,
        "deepspeed.checkpoint.utils": named(tensors.clone_tensors_for_torch_save),
        "deepspeed.comm": comm.MEMBERS,
        "deepspeed.ops.adam": named(optimizers.FusedAdam, optimizers.DeepSpeedCPUAdam),
        "deepspeed.runtime.engine": named(engine.DeepSpeedEngine),
        "deepspeed.runtime.lr_schedules": {"VALID_LR_SCHEDULES": optimizers.SCHEDULES},
        "deepspeed.runtime.zero": sharding,
        # transformers swaps this function for the time of a zero.Init. Ours has no use for it.
        "deepspeed.runtime.zero.partition_parameters": sharding
        | {"zero_wrapper_for_fp_tensor_constructor": None},
        "deepspeed.utils": {"logger": logging.getLogger("DeepSpeed")}
        | named(zero.set_z3_leaf_modules, *tensors.ACCESSORS),
        "deepspeed.zero": sharding,
    }


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", action="store_true", help="for the script itself to read")
    group.add_argument("--deepspeed_config", help="the JSON config")
    return parser


def _module(name: str) -> ModuleType:
    if name not in sys.modules:

        def missing(member: str) -> Any:
            raise UnsupportedName(f"{name}.{member}")

        module = sys.modules[name] = ModuleType(name)
        # With no path to search, an installed DeepSpeed cannot mix in.
        spec = ModuleSpec(name, None, is_package=True)
        vars(module).update(__spec__=spec, __path__=[], __getattr__=missing)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(_module(parent), child, module)
    return sys.modules[name]


class _Metadata(Distribution):
    def read_text(self, filename: str) -> str | None:
        fields = f"Metadata-Version: 2.1\nName: deepspeed\nVersion: {VERSION}\n"
        return fields if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        raise FileNotFoundError(path)


class _Finder(DistributionFinder):
    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name.startswith("deepspeed."):
            raise UnsupportedModule(name)

    def find_distributions(self, context: Any = None) -> Iterator[Distribution]:
        if context is not None and context.name == "deepspeed":
            yield _Metadata()


def _let_accelerate_see_cpu_ranks() -> None:
    """With no GPU it takes each rank for a job of one, and would give them all the same data."""
    if find_spec("accelerate") is None:
        return
    from accelerate.state import PartialState

    choose = PartialState._prepare_backend

    def choose_cpu(state: Any, cpu: bool = False, *others: Any, **named: Any) -> Any:
        wanted = os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
        return choose(state, cpu or wanted, *others, **named)

    PartialState._prepare_backend = choose_cpu
