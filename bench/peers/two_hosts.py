"""Times a step that is sharded within hosts, beside DeepSpeed's hpZ and FSDP2's hybrid mode.

Two hosts of two ranks are network namespaces on this machine, joined by one slowed link. All run
bench_step's work at stage 3. Needs: pip install -r bench/peers/requirements.txt
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from compare import CONFIG, HERE, PLAIN, SETTINGS

ROOT = HERE.parent.parent
RANKS_PER_HOST = 2
WITHIN_HOSTS = ["--set=zerort.sharding.weights=host", "--set=zerort.sharding.gradients=host"]


def on_two_hosts(command: list[object], rate: str, variables: dict[str, str]) -> str:
    job = subprocess.run(
        [str(word) for word in (ROOT / "scripts" / "two-hosts.sh", RANKS_PER_HOST, *command)],
        env=PLAIN | variables | {"LAUNCHER": "variables", "RATE": rate},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    if job.returncode != 0:
        sys.exit(job.stdout)
    return job.stdout


def figure(pattern: str, output: str) -> float:
    found = re.search(pattern, output, re.MULTILINE)
    if not found:
        sys.exit(output)
    return float(found[1])


def run_zerort(flags: list[str], options: argparse.Namespace) -> tuple[float, float]:
    """A step's seconds and bytes. A run of one step shows what the start and the end send."""
    command = [options.bin / "bench_step", *flags]
    once = on_two_hosts([*command, "--steps=1"], "", {})
    output = on_two_hosts([*command, f"--steps={options.steps}"], options.rate, {})
    first, total = (figure(r"^bytes between hosts: (\d+)", text) for text in (once, output))
    return figure(r"^step +([\d.]+) s", output), (total - first) / (options.steps - 1)


def run_peer(library: str, flags: list[str], options: argparse.Namespace) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, HERE / "peer.py", library, *flags, "--stage=3"]
        command += [f"--group={RANKS_PER_HOST}", "--bucket=50000000", f"--steps={options.steps}"]
        variables = SETTINGS["tuned"] | {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "wire"}
        on_two_hosts([*command, f"--folder={folder}"], options.rate, variables)
        return float(Path(folder, "seconds").read_text())


def compare(flags: list[str], options: argparse.Namespace) -> None:
    seconds, sent = run_zerort(flags + WITHIN_HOSTS, options)
    print(f"{'':28}{'seconds':>8}{'ratio':>7}{'MB sent':>9}{'ratio':>7}")
    print(f"{'zerort, within hosts':28}{seconds:8.2f}{'':7}{sent / 1e6:9.0f}", flush=True)
    taken, by_all = run_zerort(flags, options)
    traffic = f"{by_all / 1e6:9.0f}{by_all / sent:7.1f}"
    print(f"{'zerort, over all ranks':28}{taken:8.2f}{taken / seconds:7.1f}{traffic}", flush=True)
    for name, library in (("FSDP2, hybrid", "fsdp2"), ("DeepSpeed with hpZ", "deepspeed")):
        taken = run_peer(library, flags, options)
        print(f"{name:28}{taken:8.2f}{taken / seconds:7.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--bin", type=Path, default=ROOT / "build" / "bin", help="where bench_step is")
    add("--rate", default="1gbit", help="of the link, each way")
    add("--accumulation", type=int, default=8, help="micro-batches in a rank's step")
    add("--steps", type=int, default=3, help="in each run; a peer's best counts")
    add("--layers", type=int, default=4, help="transformer layers")
    add("--width", type=int, default=256, help="the model's width")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be 2 or more, since the first is slow")
    config = json.loads(CONFIG.read_text())
    config["gradient_accumulation_steps"] = options.accumulation
    config["zero_optimization"]["stage"] = 3
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        print(json.dumps(config), file=file, flush=True)
        model = [f"--layers={options.layers}", f"--width={options.width}"]
        compare([f"--config={file.name}", *model], options)


if __name__ == "__main__":
    main()
