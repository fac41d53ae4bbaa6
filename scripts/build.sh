#!/usr/bin/env bash
# Installs the packages, and builds the named targets, or everything, in build/.
# CMAKE_ARGS adds to the configuration.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/setup.sh
if [[ ! -f build/CMakeCache.txt ]]; then
  # One translation unit for each target parses the heavy headers once.
  first_time=(-G Ninja -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0)
fi
# shellcheck disable=SC2086
cmake -S . -B build ${first_time+"${first_time[@]}"} ${CMAKE_ARGS:-} >&2
cmake --build build --parallel "$(nproc)" ${1+--target "$@"} >&2
