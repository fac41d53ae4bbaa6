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
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import median

from report import Result, chart, table

HERE = Path(__file__).resolve().parent
CONFIG = HERE.parent / "step.json"
RANKS = 2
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

ENVIRONMENT = {
    **{key: value for key, value in os.environ.items() if not key.startswith("MALLOC_")},
    "OMP_NUM_THREADS": "1",
    "DS_ACCELERATOR": "cpu",
    # Ranks meet through a file, and then talk over loopback alone.
    "GLOO_SOCKET_IFNAME": "lo",
}
# Freed memory stays in the process, which spares a peer the page faults of its temporaries.
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def model_flags(options: argparse.Namespace) -> list[str]:
    return [f"--config={CONFIG}", f"--layers={options.layers}", f"--width={options.width}"]


def run_zerort(stage: int, options: argparse.Namespace) -> Measure:
    launch = [options.bin / "zerort", "launch", "-n", str(RANKS), options.bin / "bench_step"]
    command = [*launch, *model_flags(options), "--set", f"zero_optimization.stage={stage}"]
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=False)
    found = re.search(r"(?ms)^step +([\d.]+) s.*^memory +(\d+) MiB", done.stdout)
    if done.returncode != 0 or not found:
        sys.exit(f"bench_step failed:\n{done.stdout}{done.stderr}")
    return Measure(float(found[1]), float(found[2]))


def run_peer(peer: Peer, bucket: int, tuned: bool, options: argparse.Namespace) -> Measure:
    with tempfile.TemporaryDirectory() as name, Path(name, "log").open("w") as log:
        command = [sys.executable, str(HERE / "peer.py"), peer.library, *model_flags(options)]
        command += [f"--stage={peer.stage}", f"--bucket={bucket}", f"--steps={options.steps}"]
        command += [f"--folder={name}"]
        environment = ENVIRONMENT | (TUNED_MALLOC if tuned else {}) | {"WORLD_SIZE": str(RANKS)}
        ranks = [
            subprocess.Popen(
                command,
                env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdout=log,
                stderr=log,
            )
            for rank in range(RANKS)
        ]
        try:
            # In the order in which they end, so that no rank is left waiting for a dead one.
            if any(os.wait()[1] != 0 for _ in ranks):
                sys.exit(f"{peer.name} failed:\n{Path(name, 'log').read_text()}")
        finally:
            for process in ranks:
                process.kill()
        return Measure(**json.loads(Path(name, "0.json").read_text()))


def measure(peer: Peer, options: argparse.Namespace) -> Result:
    ours: list[Measure] = []
    runs: dict[bool, list[Measure]] = {False: [], True: []}
    # FSDP2 has no buckets: it reduces a unit at a time.
    for bucket in options.buckets if peer.library == "deepspeed" else [0]:
        for tuned, measures in runs.items():
            ours.append(run_zerort(peer.stage, options))
            measures.append(run_peer(peer, int(bucket), tuned, options))
            variant = f"{'tuned' if tuned else 'default'} malloc, bucket {bucket:g}"
            print(f"{peer.name}, {variant}: {measures[-1]}; ours: {ours[-1]}", file=sys.stderr)
    return Result(
        peer.name,
        peer.stage,
        default_seconds=min(run.seconds for run in runs[False]),
        tuned_seconds=min(run.seconds for run in runs[True]),
        mebibytes=min(run.mebibytes for run in runs[False] + runs[True]),
        our_seconds=median(run.seconds for run in ours),
        our_mebibytes=max(run.mebibytes for run in ours),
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
    add("--steps", type=int, default=3, help="for each run of a peer; its best counts")
    add("--layers", type=int, default=12, help="transformer layers")
    add("--width", type=int, default=768, help="the model's width")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be 2 or more, since a peer's first step is slow")
    for program in (options.bin / "zerort", options.bin / "bench_step"):
        if not program.is_file():
            parser.error(f"there is no {program}; run scripts/build.sh first, or give --bin")
    return options


def main() -> None:
    options = parse_options()
    model = f"GPT-2's tensors at {options.layers} layers of width {options.width}"
    libraries = f"DeepSpeed {version('deepspeed')} and PyTorch {version('torch')}"
    job = f"{model}, {RANKS} CPU ranks of one thread; {libraries}, each at its best"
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
    print(f"{job}.\n\n{table(results)}\n\nThe chart is {options.out / 'peers.svg'}")


if __name__ == "__main__":
    main()
