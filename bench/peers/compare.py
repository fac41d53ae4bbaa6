"""Times bench_step beside DeepSpeed and FSDP2, prints a table and draws a chart.

Start it with run.sh, which first installs the peers, or takes them from `--venv DIR`.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from importlib.metadata import version
from itertools import tee
from pathlib import Path
from statistics import median
from subprocess import PIPE, STDOUT

from footprint import peak_mebibytes
from report import Result, chart, quickest_table, table

HERE = Path(__file__).resolve().parent
CONFIG = HERE.parent / "step.json"
RANKS = 2
CORES = len(os.sched_getaffinity(0))
BUCKETS = [1e7, 5e7, 5e8]


@dataclass
class Peer:
    name: str
    library: str
    stage: int


@dataclass
class Measure:
    seconds: float
    mebibytes: float


PEERS = {
    "deepspeed2": Peer("DeepSpeed stage 2", "deepspeed", 2),
    "fsdp2-gathered": Peer("FSDP2, weights kept gathered", "fsdp2", 2),
    "deepspeed3": Peer("DeepSpeed stage 3", "deepspeed", 3),
    "fsdp2-resharding": Peer("FSDP2, resharding", "fsdp2", 3),
    "fsdp2-unsynced": Peer("FSDP2, whole gradients", "fsdp2", 1),
}

# zerort gets none of the variables that tune threads or malloc, even if the caller has set some.
PLAIN = {
    key: value
    for key, value in os.environ.items()
    if not key.startswith(("MALLOC_", "OMP_", "GOMP_", "KMP_", "MKL_"))
}
# Ranks meet through a file, and then talk over loopback alone.
PEER = PLAIN | {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": str(RANKS)}
SETTINGS = {
    "default": {"OMP_NUM_THREADS": "1"},  # As torchrun sets it.
    # Freed memory stays in the process, which spares a peer the page faults of its temporaries.
    "tuned": {
        "OMP_NUM_THREADS": str(max(1, CORES // RANKS)),
        "MALLOC_MMAP_MAX_": "0",
        "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    },
}


def model_flags(options: argparse.Namespace, config: Path = CONFIG) -> list[str]:
    return [f"--config={config}", f"--layers={options.layers}", f"--width={options.width}"]


def start_zerort(program: str, stage: int, options: argparse.Namespace) -> subprocess.Popen[str]:
    command = [options.bin / "zerort", "launch", "-n", str(RANKS), options.bin / program]
    command += [*model_flags(options), "--set", f"zero_optimization.stage={stage}"]
    return subprocess.Popen(command, env=PLAIN, stdout=PIPE, stderr=STDOUT, text=True)


def zerort_seconds(stage: int, options: argparse.Namespace) -> float:
    job = start_zerort("bench_step", stage, options)
    output = job.communicate()[0]
    found = re.search(r"(?m)^step +([\d.]+) s", output)
    if job.returncode != 0 or not found:
        sys.exit(f"bench_step failed:\n{output}")
    return float(found[1])


def zerort_mebibytes(stage: int, options: argparse.Namespace) -> float:
    with start_zerort("bench_step_memory", stage, options) as job:
        lines, output = tee(job.stdout or ())
        mebibytes = peak_mebibytes(lines)
    if job.returncode != 0 or mebibytes is None:
        sys.exit(f"bench_step_memory failed:\n{''.join(output)}")
    return mebibytes


def run_peer(
    peer: Peer, bucket: int, setting: str, options: argparse.Namespace, config: Path = CONFIG
) -> Measure:
    reader, writer = os.pipe()
    with tempfile.TemporaryDirectory() as name, open(reader) as pipe, ThreadPoolExecutor() as pool:
        command = [
            sys.executable,
            str(HERE / "peer.py"),
            peer.library,
            *model_flags(options, config),
        ]
        command += [f"--stage={peer.stage}", f"--bucket={bucket}", f"--steps={options.steps}"]
        command += [f"--folder={name}"]
        ranks = [
            subprocess.Popen(
                command,
                env=PEER | SETTINGS[setting] | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdout=writer,
                stderr=writer,
            )
            for rank in range(RANKS)
        ]
        os.close(writer)
        lines, output = tee(pipe)
        watching = pool.submit(peak_mebibytes, lines)
        try:
            # In the order in which they end, so that no rank is left waiting for a dead one.
            failed = any(os.wait()[1] != 0 for _ in ranks)
        finally:
            for process in ranks:
                process.kill()
        mebibytes = watching.result()
        if failed or mebibytes is None:
            sys.exit(f"{peer.name} failed:\n{''.join(output)}")
        return Measure(float(Path(name, "seconds").read_text()), mebibytes)


def measure(peer: Peer, options: argparse.Namespace) -> Result:
    # zerort's runs lie before, between and after the peer's, since a machine's speed drifts.
    ours = [zerort_seconds(peer.stage, options)]
    runs: dict[str, list[Measure]] = {setting: [] for setting in SETTINGS}
    for setting, measures in runs.items():
        # FSDP2 has no buckets: it reduces a unit at a time.
        for bucket in options.buckets if peer.library == "deepspeed" else [0]:
            measures.append(run_peer(peer, int(bucket), setting, options))
            print(f"{peer.name}, {setting}, bucket {bucket:g}: {measures[-1]}", file=sys.stderr)
        ours.append(zerort_seconds(peer.stage, options))
    print(f"zerort stage {peer.stage}: {ours} seconds", file=sys.stderr)
    return Result(
        peer.name,
        peer.stage,
        default_seconds=min(run.seconds for run in runs["default"]),
        tuned_seconds=min(run.seconds for run in runs["tuned"]),
        mebibytes=min(run.mebibytes for run in runs["default"] + runs["tuned"]),
        our_seconds=median(ours),
        our_mebibytes=zerort_mebibytes(peer.stage, options),
    )


def parse_options() -> argparse.Namespace:
    build = HERE.parent.parent / "build"
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--bin", type=Path, default=build / "bin", help="where zerort and bench_step are")
    add("--out", type=Path, default=build / "peers", help="gets results.json and peers.svg")
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="which to run")
    add("--keep", action="store_true", help="keep the other peers' results from earlier runs")
    add("--buckets", nargs="+", type=float, default=BUCKETS, help="DeepSpeed's; its best counts")
    add("--steps", type=int, default=3, help="timed in each run of a peer; its best counts")
    add("--layers", type=int, default=12, help="transformer layers")
    add("--width", type=int, default=768, help="the model's width")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be 2 or more, since a peer's first step is slow")
    for program in (options.bin / name for name in ("zerort", "bench_step", "bench_step_memory")):
        if not program.is_file():
            parser.error(f"there is no {program}; run scripts/build.sh first, or give --bin")
    return options


def main() -> None:
    options = parse_options()
    model = f"GPT-2's tensors at {options.layers} layers of width {options.width}"
    libraries = f"DeepSpeed {version('deepspeed')} and PyTorch {version('torch')}"
    job = f"{model}, {RANKS} ranks on {CORES} cores; {libraries}, each at its best"
    options.out.mkdir(parents=True, exist_ok=True)
    file = options.out / "results.json"
    saved = json.loads(file.read_text()).get(job, {}) if options.keep and file.exists() else {}
    for key in options.peers:
        saved[key] = asdict(measure(PEERS[key], options))
        file.write_text(json.dumps({job: saved}, indent=2) + "\n")

    results = [Result(**saved[key]) for key in PEERS if key in saved]
    if not results:
        sys.exit("there are no results to show")
    (options.out / "peers.svg").write_text(chart(results, job))
    print(f"{job}.", table(results), quickest_table(results), sep="\n\n")
    print(f"\nThe chart is {options.out / 'peers.svg'}")


if __name__ == "__main__":
    main()
