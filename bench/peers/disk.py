"""Times steps whose state is on disk, beside fio and DeepSpeed's NVMe offload on the same disk.

python3 bench/peers/disk.py FOLDER [--cases 1B 3B] [--deepspeed]
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from compare import CONFIG, HERE, PLAIN, RANKS, Peer, run_peer


@dataclass
class Case:
    layers: int
    width: int
    stage: int
    blocks: tuple[str, ...]
    file_bytes: int
    host_memory: str | None = None


OPTIMIZER = ("offload_optimizer",)
BOTH = (*OPTIMIZER, "offload_param")
CASES = {
    "124M": Case(12, 768, 3, BOTH, 1_500_000_000),
    "1B": Case(24, 1792, 2, OPTIMIZER, 10_300_000_000),
    "3B": Case(37, 2560, 3, BOTH, 49_000_000_000, "3GiB"),
}


def fio_speed(folder: Path, size: int) -> float:
    """Bytes a second, half read and half written: the better of taking turns and doing both at once.

    Its files are as large as the job's, since a disk may have a cache that smaller ones fit.
    """

    def run(*patterns: str) -> float:
        command = ["fio", f"--directory={folder}", f"--size={size // len(patterns) >> 20}M"]
        command += ["--direct=1", "--ioengine=io_uring", "--bs=1M", "--iodepth=16"]
        command += ["--output-format=json", "--eta=never"]
        for index, pattern in enumerate(patterns):
            command += [f"--name=fio{index}", f"--rw={pattern}"]
        # The engine's buffers are on huge pages, which can double a virtual disk's speed.
        huge_pages = PLAIN | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
        report = subprocess.check_output(command, env=huge_pages)
        milliseconds = max(job["job_runtime"] for job in json.loads(report)["jobs"])
        return float(size / milliseconds * 1000)

    run("write", "write")  # A file's first writes are slower, and the first step is not timed.
    in_turn = 2 / (1 / run("read", "read") + 1 / run("write", "write"))
    at_once = run("read", "write")
    for file in folder.glob("fio*"):
        file.unlink()
    return max(in_turn, at_once)


def write_config(case: Case, folder: Path) -> Path:
    config = json.loads(CONFIG.read_text()) | {"gradient_accumulation_steps": 1}
    offload = {block: {"device": "nvme", "nvme_path": str(folder)} for block in case.blocks}
    config["zero_optimization"] = {"stage": case.stage, **offload}
    if case.host_memory:
        config["zerort"] = {"host_memory": case.host_memory}
    file = folder / "config.json"
    file.write_text(json.dumps(config))
    return file


def run_zerort(case: Case, config: Path, options: argparse.Namespace) -> str:
    command = [options.bin / "zerort", "launch", "-n", str(RANKS), options.bin / "bench_step"]
    command += [f"--config={config}", f"--layers={case.layers}", f"--width={case.width}"]
    command += [f"--steps={options.steps}"]
    job = subprocess.run(command, env=PLAIN, capture_output=True, text=True, check=False)
    if job.returncode != 0:
        sys.exit(f"bench_step failed:\n{job.stderr}")
    return job.stdout


def measure(name: str, folder: Path, options: argparse.Namespace) -> None:
    case = CASES[name]
    config = write_config(case, folder)
    before = fio_speed(folder, case.file_bytes)
    output = run_zerort(case, config, options)
    after = fio_speed(folder, case.file_bytes)

    def figure(pattern: str) -> float:
        return float(re.findall(pattern, output)[0])

    seconds = figure(r"step +([\d.]+) s")
    speed = figure(r"disk +([\d.]+) GB") * 1e9 / seconds
    mebibytes = max(figure(r"all ranks +(\d+) MiB"), figure(r"(\d+) MiB the engines"))
    print(f"== {name}, with {' and '.join(case.blocks)} on disk\n{output}", end="")
    print(
        f"in all     {mebibytes * 2**20 / figure(r'([0-9.]+) M par') / 1e6:.2f} bytes a parameter"
    )
    print(
        f"speed      {speed / 1e9:.2f} GB/s, {2 * speed / (before + after):.0%} of fio's", end=" "
    )
    print(f"({before / 1e9:.2f} GB/s before, {after / 1e9:.2f} after)", flush=True)
    if options.deepspeed and case.stage == 3 and not case.host_memory:
        sizes = argparse.Namespace(**vars(options), layers=case.layers, width=case.width)
        peer = run_peer(Peer("DeepSpeed", "deepspeed", 3), int(5e7), "default", sizes, config)
        print(
            f"DeepSpeed  {peer.seconds:.2f} s, {peer.seconds / seconds:.1f} times as long", end=""
        )
        print(f", in {peer.mebibytes:.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="on the disk to measure, with 50 GB free for 3B")
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--steps", type=int, default=4, help="the first is not timed")
    add("--bin", type=Path, default=HERE.parent.parent / "build" / "bin")
    add("--deepspeed", action="store_true", help="run it on 124M; it needs libaio-dev")
    options = parser.parse_args()
    for name in options.cases:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            measure(name, Path(folder).resolve(), options)


if __name__ == "__main__":
    main()
