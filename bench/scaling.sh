#!/usr/bin/env bash
# How bench_step's cost grows with more ranks than cores.
# usage: bench/scaling.sh [STAGE]
set -euo pipefail
cd "$(dirname "$0")/.."
stage=${1:-2}

# Prints the ranks, and the ns for each byte that all of them move.
measure() {
  build/bin/zerort launch -n "$1" build/bin/bench_step \
    --config bench/step.json --set "zero_optimization.stage=$stage" |
    awk -v ranks="$1" '
      $1 == "step"  { ns = $2 * 1e9 }
      $1 == "floor" { moved = substr($4, 2) * 1e9 * ranks }
      END { print ranks, ns / moved }'
}

# The jobs take turns, since a shared machine's bandwidth drifts. Each one's best run counts.
for _ in 1 2 3; do
  measure 2
  measure 8
done | awk -v stage="$stage" '
  !($1 in best) || $2 < best[$1] { best[$1] = $2 }
  END {
    printf "stage %d: %.4f ns a byte moved on 2 ranks, and %.4f on 8: %.2f x\n",
      stage, best[2], best[8], best[8] / best[2]
  }'
