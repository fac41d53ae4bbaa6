"""Runs the same Python programs on DeepSpeed and on zerort. It needs both installed."""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import tee
from pathlib import Path
from statistics import median
from typing import Any

from compare import HERE, PLAIN, SETTINGS, Peer, run_peer
from footprint import peak_mebibytes

RUNNERS = {"DeepSpeed": [str(HERE.parent / "on_deepspeed.py")], "zerort": ["-m", "zerort.run"]}
#: What zerort.run does to malloc by itself, DeepSpeed gets only when tuned.
SIDES = [("DeepSpeed", "default"), ("DeepSpeed", "tuned"), ("zerort", "default")]


def report(title: str, rows: dict[tuple[str, str], tuple[float, float]]) -> None:
    ours = rows["zerort", "default"][0]
    print(f"\n| {title} | step | peak MiB | over zerort's step |\n|---|--:|--:|--:|")
    for (library, setting), (seconds, mebibytes) in rows.items():
        cells = f"{seconds:.2f} s | {mebibytes:,.0f} | {seconds / ours:.1f}"
        print(f"| {library}, {setting} | {cells} |", flush=True)


def time_steps(options: argparse.Namespace) -> None:
    for stage in options.stages:
        rows = {}
        for library, setting in SIDES:
            peer = Peer(library, library.lower(), stage)
            measure = run_peer(peer, int(options.bucket), setting, options)
            rows[library, setting] = measure.seconds, measure.mebibytes
        report(f"stage {stage}", rows)


def run_trainer(library: str, setting: str, ranks: int, folder: Path, **flags: object) -> Any:
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [*RUNNERS[library], str(HERE / "trainer_script.py"), f"--folder={folder}"]
    command += [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    variables = PLAIN | {"GLOO_SOCKET_IFNAME": "lo"}
    variables |= SETTINGS[setting] if setting == "tuned" else {}
    with subprocess.Popen(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        lines, output = tee(job.stdout or ())
        mebibytes = peak_mebibytes(lines)
    if job.returncode != 0:
        sys.exit(f"{library} failed:\n{''.join(output)}")
    return json.loads((folder / "figures.json").read_text()) | {"mebibytes": mebibytes}


def compare_losses(theirs: list[float], ours: list[float]) -> None:
    furthest = max(abs(one - other) for one, other in zip(theirs, ours, strict=True))
    print(f"\nDeepSpeed's losses: {theirs}\nzerort's losses:    {ours}")
    print(f"They differ by at most {furthest:.1e}.")
    if furthest > 1e-4:
        sys.exit("That is too much.")


def time_trainer(options: argparse.Namespace, folder: Path) -> None:
    flags = {"model": options.model, "text": options.text, "batch": 2, "accumulation": 1}
    runs = {side: run_trainer(*side, 2, folder, steps=7, save_at=0, **flags) for side in SIDES}
    # The first step is slow on both.
    rows = {side: (median(run["seconds"][1:]), run["mebibytes"]) for side, run in runs.items()}
    report("Trainer at stage 3", rows)
    compare_losses(runs[SIDES[0]]["losses"], runs[SIDES[-1]]["losses"])


def resume_trainer(options: argparse.Namespace, folder: Path) -> None:
    """Six samples a step, so that two ranks and three have the same batches."""
    flags = {"model": options.model, "text": options.text, "steps": 5, "batch": 1}
    theirs = run_trainer("DeepSpeed", "tuned", 2, folder, accumulation=3, save_at=3, **flags)
    flags["resume"] = folder / "checkpoint-3"
    ours = run_trainer("zerort", "default", 3, folder, accumulation=2, save_at=0, **flags)
    print("\nSteps 4 and 5: on two ranks, and on three from DeepSpeed's checkpoint of step 3.")
    compare_losses(theirs["losses"][3:], ours["losses"][3:])


def offload_trainer(options: argparse.Namespace, folder: Path) -> None:
    """In FP32, since few CPUs have FP16 arithmetic."""
    config = json.loads(options.config.read_text()) | {"fp16": {"enabled": False}}
    flags = {"model": options.model, "text": options.text, "steps": 5, "save_at": 0}
    flags |= {"batch": config["train_micro_batch_size_per_gpu"], "accumulation": 1}
    runs = {}
    for device in ("none", "nvme"):
        for block in ("offload_optimizer", "offload_param"):
            config["zero_optimization"][block] |= {"device": device, "nvme_path": str(folder)}
        file = folder / "config.json"
        file.write_text(json.dumps(config))
        run = runs[device] = run_trainer("zerort", "default", 2, folder, config=file, **flags)
        figures = f"{median(run['seconds'][1:]):.2f} s a step in {run['mebibytes']:,.0f} MiB"
        print(f"{device}: {figures}; losses {run['losses']}; masters {run['masters'][:16]}")
    if runs["none"]["masters"] != runs["nvme"]["masters"]:
        sys.exit("The masters differ.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    add = commands.add_parser("step", help="compare.py's work, with no arithmetic").add_argument
    add("--stages", nargs="+", type=int, default=[2, 3])
    add("--bucket", type=float, default=5e7, help="the bucket sizes in the config")
    add("--steps", type=int, default=3, help="timed in each run; the best counts")
    add("--layers", type=int, default=12)
    add("--width", type=int, default=768)
    purposes = {
        "trainer": ("fine-tunes", time_trainer),
        "resume": ("goes on from DeepSpeed's files", resume_trainer),
        "disk": ("fine-tunes in memory and on TMPDIR's disk, on zerort alone", offload_trainer),
    }
    for name, (purpose, _) in purposes.items():
        add = commands.add_parser(name, help=f"a Trainer script {purpose}").add_argument
        add("text", type=Path, help="a file of text to train on")
        add("--model", default="HuggingFaceTB/SmolLM2-135M")
        if name == "disk":
            add("config", type=Path, help="one that offloads the optimizer and the weights")
    options = parser.parse_args()
    if options.command == "step":
        return time_steps(options)
    with tempfile.TemporaryDirectory() as folder:
        purposes[options.command][1](options, Path(folder))


if __name__ == "__main__":
    main()
