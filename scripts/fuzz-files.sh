#!/usr/bin/env bash
# Fuzzes a file reader under ASan and UBSan. Needs clang++ with its libFuzzer runtime.
# usage: scripts/fuzz-files.sh safetensors|checkpoint [SECONDS]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
target=${1:?usage: scripts/fuzz-files.sh safetensors|checkpoint [SECONDS]}
out=$root/build/fuzz/$target
mkdir -p "$out/corpus"

# One translation unit, so that each header is compiled once.
printf '#include "%s"\n' "$root"/base/{file,json_node,shape,safetensors_*}.cpp \
  "$root"/checkpoint/{checksum,export,manifest,manifest_text,reader,shard_file}.cpp \
  "$root/memory/state/encoding.cpp" \
  "$root/tests/fuzz/plain_convert.cpp" "$root/tests/fuzz/${target}_fuzzer.cpp" >"$out/all.cpp"
"${CXX:-clang++}" -std=c++20 -O1 -gline-tables-only -fsanitize=fuzzer,address,undefined \
  -fno-sanitize-recover=all -I"$root" -I"$root/include" -DHWY_COMPILE_ONLY_STATIC "$out/all.cpp" \
  "$root/memory/state/encoding_simd.cpp" -lfmt -lhwy -lxxhash -o "$out/fuzzer"

fixture=$root/tests/data/checkpoint-v1/step-00000003
if [ "$target" = checkpoint ]; then
  cat "$fixture"/* >"$out/corpus/fixture"
  cp "$root"/tests/fuzz/seeds/* "$out/corpus"
else
  cp "$fixture/rank-00001.safetensors" "$root"/tests/data/deepspeed-runs/adamw-stage3/*.safetensors \
    "$out/corpus"
  echo '{"weight_map": {"a": "shard"}}' >"$out/corpus/index"
fi
printf '"%s"\n' F32 BF16 F16 F64 I32 I64 U8 BOOL __metadata__ frozen buffer trainable \
  4294967296 4611686018427387903 72057594037927936 >"$out/dictionary"
# Each input is written to files, which is quickest in memory.
[ -w /dev/shm ] && export TMPDIR=/dev/shm
exec "$out/fuzzer" -max_total_time="${2:-600}" -timeout=20 -dict="$out/dictionary" \
  -artifact_prefix="$out/" "$out/corpus"
