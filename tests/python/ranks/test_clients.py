import json
from pathlib import Path

import pytest
import torch.distributed as dist
from clients import CASES

RECORDED = Path(__file__).parents[2] / "data" / "deepspeed-python" / "clients.json"


@pytest.mark.parametrize("case", CASES)
def test_a_client_gets_the_figures_that_it_gets_from_deepspeed(case, folder):
    found = CASES[case](folder)
    dist.barrier()
    expected = json.loads(RECORDED.read_text())[case]
    assert len(expected["loss"]) >= 6
    for key in expected if dist.get_rank() == 0 else ():
        tolerance = {"rel": 1e-4} if key in ("grad_norm", "learning_rate") else {"abs": 1e-4}
        assert found[key] == pytest.approx(expected[key], **tolerance), key
