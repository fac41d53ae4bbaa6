#!/usr/bin/env bash
# Fuzzes the config reader under ASan and UBSan. Needs clang++ with its libFuzzer runtime.
# usage: scripts/fuzz-config.sh [SECONDS [FOLDER OF MORE SEEDS]...]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
out=$root/build/fuzz
mkdir -p "$out/corpus"

# One translation unit, so that each header is compiled once.
printf '#include "%s"\n' "$root"/base/config/*.cpp "$root/optimizer/schedule.cpp" \
  "$root/tests/fuzz/config_fuzzer.cpp" >"$out/all.cpp"
"${CXX:-clang++}" -std=c++20 -O1 -gline-tables-only -fsanitize=fuzzer,address,undefined \
  -fno-sanitize-recover=all -I"$root" -I"$root/include" "$out/all.cpp" -lfmt -o "$out/config_fuzzer"

# The fuzzer's dictionary: every key and every word among the values.
grep -oE '"[A-Za-z0-9_]+"' "$root/configs/config.schema.json" | sort -u >"$out/dictionary"
exec "$out/config_fuzzer" -max_total_time="${1:-600}" -max_len=4096 -timeout=20 \
  -dict="$out/dictionary" -artifact_prefix="$out/" "$out/corpus" "$root/configs" "${@:2}"
