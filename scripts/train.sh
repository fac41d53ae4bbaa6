#!/usr/bin/env bash
# Sets everything up, and trains a small GPT on two ranks. Arguments go to gpt: try --help.
set -euo pipefail
root=$(dirname "$0")/..

"$root/scripts/build.sh" zerort_cli gpt
config=(--config "$root/configs/zero2.json")
[[ " $* " != *" --config"* ]] || config=()
exec "$root/build/bin/zerort" launch -n 2 "$root/build/bin/gpt" "${config[@]}" "$@"
