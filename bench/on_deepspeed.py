"""Runs a script on the real DeepSpeed and CPU ranks, as `-m zerort.run` runs it on zerort.

torchrun --nproc-per-node 2 bench/on_deepspeed.py train.py [ARGUMENT]...
"""

import os
import runpy
import sys
from typing import Any

os.environ.setdefault("DS_ACCELERATOR", "cpu")

import deepspeed
from accelerate.state import PartialState

# Only inference uses this extension, and starting would compile it.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# It wants FP16 instructions on a CPU, where PyTorch's emulation will do.
deepspeed.get_accelerator().is_fp16_supported = lambda: True

choose_backend = PartialState._prepare_backend


def choose_cpu(state: Any, _cpu: bool = False, *others: Any, **named: Any) -> Any:
    """With no GPU, accelerate would take each rank for a job of one."""
    return choose_backend(state, True, *others, **named)


PartialState._prepare_backend = choose_cpu

del sys.argv[0]
sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
