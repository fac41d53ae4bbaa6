#!/usr/bin/env bash
# Kills one rank of a job at a random moment, restarts the job at another size and stage, and checks
# that it reaches the bits of the unbroken run. The job saves at every step, in the foreground and
# in the background by turns, and up to three kills in a row hit the same run.
# usage: scripts/kill-and-resume.sh [KILLS [SEED [FOLDER OF PROGRAMS]]]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
wanted=${1:-200}
RANDOM=${2:-1}
bin=${3:-$root/build/bin}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# job RANKS [WRAPPER]...
job() {
  "$bin/zerort" launch -n "$1" "${@:2}" "$bin/resumable_job" \
    --config "$root/tests/failures/job/config.json" --rows 1500 \
    --set zero_optimization.stage=$((2 + RANDOM % 2)) \
    --set zero_optimization.reduce_bucket_size=$((5000 + RANDOM)) \
    --checkpoints "$work/saved" --out "$work/out" >"$work/log" 2>&1
}

give_up() {
  cat "$work/log" >&2
  echo "after $kills kills: $1" >&2
  exit 1
}

kills=0 in_saves=0 restarts=0
start=$(date +%s%N)
job 2 || give_up "the unbroken run failed"
span=$((($(date +%s%N) - start) / 1000))
mv "$work/out" "$work/expected"

# shellcheck disable=SC2016  # The rank's own shell expands these.
killer='rank=$1 delay=$2; shift 2
        [ "$ZERORT_RANK" = "$rank" ] && exec timeout --foreground -s KILL "$delay" "$@"; exec "$@"'

while ((kills < wanted)); do
  rm -rf "$work/saved" "$work/out"
  for ((left = 1 + RANDOM % 3; left > 0 && kills < wanted; --left)); do
    ranks=$((2 + RANDOM % 3))
    victim=$((RANDOM % ranks))
    status=0
    job "$ranks" sh -c "$killer" sh "$victim" "$((1 + RANDOM * span / 32768))e-6" || status=$?
    # The job was quicker than the kill. timeout says 124 if that was a close call.
    ((status == 0 || status == 124)) && break
    ((status == 137)) || give_up "a job whose rank $victim was killed exited with $status"
    kills=$((kills + 1))
    # A survivor may have cleared away the draft, but then its error says what it was waiting for.
    if compgen -G "$work/saved/*.partial" >/dev/null || grep -q "'s checkpoint" "$work/log"; then
      in_saves=$((in_saves + 1))
    fi
  done
  job $((1 + RANDOM % 4)) || give_up "the restart failed"
  cmp -s "$work/out" "$work/expected" || give_up "the restart reached other bits"
  restarts=$((restarts + 1))
done
echo "$kills kills, $in_saves of them in a save; all $restarts runs reached the unbroken run's bits"
