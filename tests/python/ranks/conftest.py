"""These tests run on every rank of a torchrun job at once, so that PyTorch is imported only once."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch.distributed as dist
import zerort

zerort.patch_deepspeed()
dist.init_process_group("gloo")


@pytest.fixture
def folder():
    """An empty folder that all ranks share."""
    names = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(names)
    yield Path(names[0])
    if dist.get_rank() == 0:
        shutil.rmtree(names[0], ignore_errors=True)
