#!/usr/bin/env bash
# Trains gpt on two hosts under each reduction algorithm. Checks the results against one host's, and
# the bytes on the link against the table in docs/communication.md.
# usage: scripts/check-two-hosts.sh [STEPS [RANKS_PER_HOST [FOLDER OF PROGRAMS]]]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
steps=${1:-20}
neighbours=${2:-2}
bin=${3:-$root/build/bin}
ranks=$((2 * neighbours))
rounds=2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# train NAME ALGORITHM STEPS LAUNCHER...
train() {
  "${@:4}" "$bin/gpt" --config "$root/configs/zero2.json" --steps "$3" --sample 0 \
    --layers 2 --width 128 --heads 4 --context 32 --set zerort.reduction.algorithm="$2" \
    --set train_micro_batch_size_per_gpu=1 --set train_batch_size=$((rounds * ranks)) \
    --set scheduler=null --metrics "$work/$1.jsonl" --export "$work/$1" >/dev/null 2>"$work/$1.log" || {
    local status=$?
    cat "$work/$1.log" >&2
    exit $status
  }
}
two_hosts=("$root/scripts/two-hosts.sh" "$neighbours")
link_bytes() { sed -n 's/^bytes between hosts: //p' "$work/$1.log"; }
column() { sed -E "s/.*\"$2\": *([^,}]*).*/\1/" "$work/$1.jsonl"; }

# drift NAME KEY STEPS: the largest relative difference from one host in the first steps.
drift() {
  paste <(column one "$2") <(column "$1" "$2") | awk -v steps="$3" '
    NR <= steps { d = $2 / $1 - 1; if (d < 0) d = -d; if (!(d <= most)) most = d }
    END { printf "%.1e", most }'
}

# require CONDITION COMPLAINT
require() { awk "BEGIN { exit !($1) }" || { echo "check-two-hosts.sh: $2" >&2; exit 1; }; }

train idle ordered 0 "${two_hosts[@]}" # What starting and ending cost.
train one ordered "$steps" "$bin/zerort" launch -n $ranks
parameters=$(sed -En 's/.* ([0-9]+) trainable .*/\1/p' "$work/one.log")

# Open MPI sums up a binomial tree. These are its edges that join the two hosts.
crossings=0
for ((rank = neighbours; rank < ranks; ++rank)); do
  if (((rank & (rank - 1)) < neighbours)); then crossings=$((crossings + 1)); fi
done
# Bytes between hosts for each parameter and reduction, over all ranks. Spreading the weights adds 2.
declare -A planned=([ordered]="2 * $neighbours" [hierarchical]=4 [native]="(2 * $crossings + 1)")
declare -A tolerance=([ordered]=0 [hierarchical]=1e-6 [native]=1e-2)

echo "gpt, $parameters parameters, $steps steps of $rounds reductions, 2 hosts of $neighbours ranks"
printf '%-13s %16s %16s %11s %11s\n' algorithm 'bytes a step' table 'first norm' 'any loss'
for algorithm in ordered hierarchical native; do
  train $algorithm $algorithm "$steps" "${two_hosts[@]}"
  measured=$((($(link_bytes $algorithm) - $(link_bytes idle)) / steps))
  table=$(awk "BEGIN { printf \"%.0f\", $parameters * ($rounds * ${planned[$algorithm]} + 2) }")
  norm=$(drift $algorithm grad_norm 1)
  loss=$(drift $algorithm loss "$steps")
  printf '%-13s %16d %16d %11s %11s\n' $algorithm $measured "$table" "$norm" "$loss"
  require "$norm <= ${tolerance[$algorithm]} && $loss < 1e-2" "$algorithm strays from one host"
  require "$measured > 0.99 * $table && $measured < 1.05 * $table" \
    "$algorithm does not send what the table says"
done
cmp "$work/one/model.safetensors" "$work/ordered/model.safetensors"
cmp "$work/one.jsonl" "$work/ordered.jsonl"
echo "ordered has one host's bits"
