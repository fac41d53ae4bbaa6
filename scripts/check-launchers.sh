#!/usr/bin/env bash
# Trains on two hosts of two ranks under each launcher of two-hosts.sh, and compares the weights with
# one host's. Under torchrun with --max-restarts, a rank is killed on the way. Then it kills a rank and
# cuts the link with no launcher to help, and checks what each rank says.
# usage: scripts/check-launchers.sh [FOLDER OF PROGRAMS [LAUNCHER]...]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
bin=$(realpath "${1:-$root/build/bin}")
launchers=("${@:2}")
((${#launchers[@]})) || launchers=(
  zerort variables mpirun torchrun 'torchrun --max-restarts 1'
  'torchrun --max-restarts 1 --rdzv-backend c10d --rdzv-endpoint first --rdzv-id job'
  srun 'srun --mpi=pmi2' 'srun --mpi=pmix' srun-zerort srun-torchrun)
PATH=$bin:$PATH
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

job=(resumable_job --config "$root/tests/failures/job/config.json" --set train_batch_size=8
     --set zerort.reduction.algorithm=ordered --checkpoints "$work/run/saved" --out "$work/run/weights")
kill_rank_1=(--signal 9 --signal-step 4)

complain() {
  cat "$work/log" >&2
  echo "check-launchers.sh: $1" >&2
  exit 1
}

# run LAUNCHER COMMAND...
run() {
  rm -rf "$work/run"
  mkdir "$work/run"
  status=0
  LAUNCHER=$1 "$root/scripts/two-hosts.sh" 2 "${@:2}" >"$work/log" 2>&1 || status=$?
  if ((status == 77)); then
    cat "$work/log" >&2
    exit 77
  fi
}

# said RANKS PATTERN
said() { (($(grep -cE "$2" "$work/log") == $1)) || complain "$1 ranks should have said: $2"; }

mkdir "$work/run"
zerort launch -n 4 "${job[@]}" >"$work/log" 2>&1 || complain "one host failed"
mv "$work/run/weights" "$work/expected"

for launcher in "${launchers[@]}"; do
  if [[ $launcher == *--max-restarts* ]]; then
    # shellcheck disable=SC2016
    once='[ "$RANK" = 1 ] && mkdir "$0" 2>/dev/null && exec "$@" '"${kill_rank_1[*]}"'; exec "$@"'
    run "$launcher" sh -c "$once" "$work/run/killed" "${job[@]}"
    said 4 'at step [23]$'
  else
    run "$launcher" "${job[@]}"
  fi
  ((status == 0)) || complain "$launcher failed"
  said 1 'rank 3 is process .* at step 0$'
  cmp "$work/expected" "$work/run/weights" || complain "$launcher strays from one host"
  echo "$launcher: one host's bits"
done

run variables "${job[@]}" "${kill_rank_1[@]}" --set zerort.timeout_seconds=1e6
said 3 'error: .*rank 1 died'
echo "a killed rank is named by the other three"

# shellcheck disable=SC2016
cut='[ "$RANK" != 3 ] || { until ls "$0"/step-*/manifest.json >/dev/null 2>&1; do sleep 0.01; done
     ip link set wire down; } & exec "$@"'
run variables sh -c "$cut" "$work/run/saved" "${job[@]}" --steps 1000000 --set zerort.timeout_seconds=2
said 4 'error: .*did not come to .* within 2 s'
echo "a cut link ends all four"
