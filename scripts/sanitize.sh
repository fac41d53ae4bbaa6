#!/usr/bin/env bash
# Runs folders of tests under sanitizers: scripts/sanitize.sh address,undefined runtime comm
set -euo pipefail
cd "$(dirname "$0")/.."

sanitizers=$1
shift
build=build-${sanitizers%%,*}
cmake -S . -B "$build" -G Ninja -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 \
  -DZERORT_SANITIZE="$sanitizers" -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-Og -g1" \
  -DZERORT_CUDA=OFF -DZERORT_MPI=OFF -DZERORT_LIBFABRIC=OFF -DZERORT_TORCH=OFF >/dev/null
cmake --build "$build" --parallel "$(nproc)" --target "${@/%/_tests}"
# All but the first take minutes here, on paths that other tests take too.
left_out='MPI|stand-in for NCCL gets|launches of a hierarchical|7B on|an estimate has|all of it with (simulated|cpu-disk|simulated-offload)$'
# ThreadSanitizer sees within one process only, and the simulated GPU has a single lock.
[[ $sanitizers != thread ]] || left_out+='|(processes|callback) conform|all of it with'
IFS='|'
TSAN_OPTIONS=halt_on_error=1 ctest --test-dir "$build" --parallel "$(nproc)" --output-on-failure \
  --no-tests=error --label-regex "^($*)\$" --exclude-regex "$left_out"
