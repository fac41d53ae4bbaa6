"""Whole jobs, started as a user starts them."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import torch
import zerort

HERE = Path(__file__).parent
# Without bytecode files, each of the jobs' processes would compile PyTorch's sources again.
VARIABLES = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONDONTWRITEBYTECODE": ""}
COMMAND = [sys.executable, "-c", "from zerort._command import main; main()"]
#: These only end a hang, so they leave room for a machine that is several times slower.
SECONDS_FOR_A_TEST, SECONDS_FOR_A_JOB = 300, 1200


def torchrun(ranks, *arguments, **options):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return run(*launcher, *loopback, *arguments, **options)


def run(*command, seconds=SECONDS_FOR_A_TEST):
    """Ends a late job with SIGTERM, which a launcher passes on. SIGKILL would orphan its ranks."""
    limited = ["timeout", "--foreground", "--verbose", "--kill-after=60", str(seconds), *command]
    return subprocess.run(limited, env=VARIABLES, text=True, capture_output=True, check=False)


def test_everything_that_runs_on_two_ranks():
    limits = [f"-ofaulthandler_timeout={SECONDS_FOR_A_TEST}", "-ofaulthandler_exit_on_timeout=true"]
    tests = ["-m", "pytest", "-qx", "-pno:cacheprovider", *limits, HERE / "ranks"]
    job = torchrun(2, *tests, seconds=SECONDS_FOR_A_JOB)
    assert job.returncode == 0, job.stdout + job.stderr


def test_a_deepspeed_script_resumes_on_three_ranks_what_deepspeed_saved_on_two(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(f"""
import json, sys
import deepspeed, torch
from safetensors.torch import load_file
sys.path.append({str(HERE / "ranks")!r})
from make_checkpoints import start

model, engine = start("stage3")
engine.load_checkpoint(sys.argv[1])
found = deepspeed.utils.safe_get_full_optimizer_state(model.down.weight, "exp_avg")
same = torch.equal(found, load_file(sys.argv[1] + "/expected.safetensors")["exp_avg/down.weight"])
if engine.global_rank == 2:
    print(json.dumps([engine.world_size, engine.global_steps, same]))
""")
    saved = HERE.parent / "data" / "deepspeed-python" / "stage3"
    job = torchrun(3, "-m", "zerort.run", script, saved)
    assert job.returncode == 0, job.stderr
    assert json.loads(job.stdout) == [3, 3, True]
    assert job.stderr.count("stands in for DeepSpeed in this job") == 1


def test_a_trainer_joins_torchruns_ranks_before_pytorch_does(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("""
import torch, zerort
module = torch.nn.Linear(1, 1, bias=False)
trainer = zerort.Trainer(module, {"train_micro_batch_size_per_gpu": 1})
torch.distributed.init_process_group("gloo")
trainer.backward(module(torch.tensor([3.0 + trainer.rank])).sum())
norm = trainer.step().grad_norm
if torch.distributed.get_rank() == 1:
    print(trainer.rank, norm)
torch.distributed.destroy_process_group()
""")
    job = torchrun(2, script)
    assert job.stdout == "1 3.5\n", job.stderr


def write_deepspeeds_checkpoint(folder, layers, width):
    """Of stage 2 on one rank. The masters and both moments are one vector, to save time."""
    shapes = {f"layers.{i}.weight": torch.Size([width]) for i in range(layers)}
    model = {"module": dict.fromkeys(shapes), "param_shapes": [shapes], "ds_config": {}}
    model |= {"buffer_names": [], "shared_params": {}, "dp_world_size": 1, "mp_world_size": 1}
    model |= {"global_steps": 1, "global_samples": 1, "skipped_steps": 0}
    torch.save(model, folder / "mp_rank_00_model_states.pt")
    flat = torch.ones(layers * width)
    adam = {"state": {0: {"exp_avg": flat, "exp_avg_sq": flat}}, "param_groups": [{"params": [0]}]}
    state = {"single_partition_of_fp32_groups": [flat], "base_optimizer_state": adam}
    file = folder / "zero_pp_rank_0_mp_rank_00_optim_states.pt"
    torch.save({"optimizer_state_dict": state}, file)


def test_the_converter_takes_less_memory_than_the_models_weights(tmp_path):
    layers, width = 64, 1 << 20
    write_deepspeeds_checkpoint(tmp_path, layers, width)
    program = """
import resource, sys, torch
from pathlib import Path
from zerort.convert import convert

folder = Path(sys.argv[1])
shapes = {f"layers.{i}.weight": torch.Size([1 << 20]) for i in range(80)}
flat = torch.from_file(str(folder / "zeros"), shared=True, size=80 << 20)
model = {"module": dict.fromkeys(shapes), "param_shapes": [shapes], "ds_config": {}}
model |= {"buffer_names": [], "shared_params": {}, "dp_world_size": 1, "mp_world_size": 1}
model |= {"global_steps": 1, "global_samples": 1, "skipped_steps": 0}
adam = {"state": {0: {"exp_avg": flat, "exp_avg_sq": flat}}, "param_groups": [{"params": [0]}]}
state = {"single_partition_of_fp32_groups": [flat], "base_optimizer_state": adam}
torch.save(model, folder / "mp_rank_00_model_states.pt")
torch.save({"optimizer_state_dict": state}, folder / "zero_pp_rank_0_mp_rank_00_optim_states.pt")
"""
    program = """
import re, sys
from pathlib import Path
from zerort.convert import convert

def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

before = peak()
convert(Path(sys.argv[1]), Path(sys.argv[1], "converted"))
print(peak() - before)
"""
    job = run(sys.executable, "-c", program, tmp_path)
    shutil.rmtree(tmp_path)
    assert job.returncode == 0, job.stderr
    assert int(job.stdout.split()[-1]) < 4 * layers * width


def test_ctrl_c_ends_a_wait_for_a_rank_that_is_stuck():
    program = """
import os, signal, sys, threading, torch, zerort
module = torch.nn.Linear(2, 2)
trainer = zerort.Trainer(module, {"train_micro_batch_size_per_gpu": 1})
if trainer.rank == 1:
    signal.pause()
threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
trainer.read(module.bias)
"""
    job = run(*COMMAND, "launch", "-n", "2", sys.executable, "-c", program)
    assert "zerort: interrupted while waiting in the engine" in job.stderr
    assert job.returncode == 128 + signal.SIGINT


def test_the_package_has_the_command():
    assert run(*COMMAND, "--version").stdout == f"zerort {zerort.__version__}\n"
