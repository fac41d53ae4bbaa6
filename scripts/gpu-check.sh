#!/usr/bin/env bash
# Builds, tests and benchmarks the CUDA back end, and prints one table. What needs a GPU that this
# host lacks is shown as skipped. Exits with 1 if a check fails or a figure misses its target.
# usage: scripts/gpu-check.sh [BUILD FOLDER]     The logs go to BUILD FOLDER/gpu-check.
set -uo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
build=$(realpath -m "${1:-$root/build/gpu}")
logs=$build/gpu-check
bin=$build/bin
tests=$build/tests/cuda/cuda_tests
python=${PYTHON:-python3}
gpus=$(nvidia-smi -L 2>/dev/null | grep -c '^GPU')
rows=()
failed=0
skipped=0
mkdir -p "$logs"
# An installed toolkit is often not on the PATH.
export PATH=$PATH${CUDA_HOME:+:$CUDA_HOME/bin}:/usr/local/cuda/bin
if [[ -d $root/dependencies ]]; then
  export LD_LIBRARY_PATH=$root/dependencies/lib/$(uname -m)-linux-gnu${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi

row() { rows+=("$(printf '%-52s %-22s %s' "$1" "$2" "${3:-}")"); }
skip() {
  row "$1" skipped "$2"
  skipped=$((skipped + 1))
}

# check NAME COMMAND...   The output is left in $log. COMMAND may set $excuse to count as skipped.
check() {
  local name=$1 start=$SECONDS excuse=
  log=$logs/${name//[^a-zA-Z0-9]/_}.log
  echo "$name" >&2
  if "${@:2}" >"$log" 2>&1; then
    row "$name" ok "$((SECONDS - start)) s"
  elif [[ -n $excuse ]]; then
    skip "$name" "$excuse"
    return 1
  else
    row "$name" FAILED "$log"
    failed=1
    return 1
  fi
}

# all_pass COMMAND...   Catch2 also exits with 0 if its tests skip themselves, or if none matches.
all_pass() {
  "$@" && grep -q '^All tests passed ([1-9]' "$log" && ! grep -q '^SKIPPED: ' "$log"
}

# figure NAME VALUE UNIT [LEAST]   What is not a number misses.
figure() {
  local verdict=
  if [[ -n ${4:-} && $2 == [0-9]* ]] && awk "BEGIN { exit !($2 >= $4) }"; then
    verdict="meets $4"
  elif [[ -n ${4:-} ]]; then
    verdict="MISSES $4"
    failed=1
  fi
  row "  $1" "$2 $3" "$verdict"
}

value_of() { awk -F '\t' -v name="$1" '$1 == name { print $2 }' "$2"; }

# figures [KERNEL]...   The lines of a benchmark's log. Each KERNEL must be there, at 90% or more.
figures() {
  local name value unit
  for name in "$@"; do figure "$name" "$(value_of "$name" "$log")" "% of copy" 90; done
  while IFS=$'\t' read -r name value unit; do
    if [[ -n $unit && $(printf '|%s|' "$@") != *"|$name|"* ]]; then
      figure "$name" "$value" "$unit"
    fi
  done <"$log"
}

ratio() { awk -v a="$1" -v b="$2" 'BEGIN { if (a > 0 && b > 0) printf "%.3f", a / b }'; }

build_all() {
  local options=(-DZERORT_CUDA=ON -DCMAKE_UNITY_BUILD=ON -DZERORT_TORCH=OFF -DZERORT_MPI=OFF)
  local wheel
  ((gpus == 0)) || options+=(-DCMAKE_CUDA_ARCHITECTURES=native)
  [[ ! -d $root/dependencies ]] || options+=("-DCMAKE_PREFIX_PATH=$root/dependencies")
  wheel=$("$python" -c 'import nvidia.nccl as n; print(list(n.__path__)[0])' 2>/dev/null)
  [[ -z $wheel ]] || options+=("-DNCCL_ROOT=${NCCL_ROOT:-$wheel}")
  [[ -f $build/CTestTestfile.cmake ]] || cmake -S "$root" -B "$build" "${options[@]}" || return
  local targets=(cuda_tests zerort_cli replay bench_cuda bench_step)
  # It is left out where there is no cuBLAS.
  if [[ -d $build/examples/cuda_mlp/CMakeFiles/cuda_mlp.dir ]]; then targets+=(cuda_mlp); fi
  cmake --build "$build" -j "$(nproc)" --target "${targets[@]}"
}

# on_ranks N COMMAND...   With one GPU, each rank tells NCCL that it is on a host of its own.
on_ranks() {
  local command=("${@:2}")
  if (($1 > gpus && gpus > 0)); then
    # shellcheck disable=SC2016
    command=(env NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1
             bash -c 'NCCL_HOSTID=rank$ZERORT_RANK exec "$@"' - "${command[@]}")
  fi
  timeout 60 "$bin/zerort" launch -n "$1" "${command[@]}"
}

# replay_alike DEVICE RANKS [OPTION]...   Stage 3 of a recorded run, against the CPU.
replay_alike() {
  local runs=$root/tests/data/deepspeed-runs
  local replay=("$bin/replay" --config "$runs/adamw-stage3/config.json"
                --trace "$runs/trace.safetensors" --set zerort.timeout_seconds=40)
  rm -f "$logs/expected" "$logs/found"
  on_ranks 1 "${replay[@]}" --out "$logs/expected" &&
    on_ranks "$2" "${replay[@]}" --out "$logs/found" --set "zerort.device=$1" "${@:3}" &&
    cmp "$logs/expected" "$logs/found"
}

mlp_learns() {
  on_ranks 1 "$bin/cuda_mlp" --config "$root/examples/cuda_mlp/config.json" |
    awk '{ print } NR == 1 { first = $4 } END { exit !(NR > 1 && $4 < first / 2) }'
}

check_bits() {
  local alone='[gpu]~[ranks]~[cublas]'
  check "kernels and training: the CPU's bits" all_pass timeout 120 "$tests" "$alone"
  if ((gpus > 1)); then
    check "collectives on two GPUs: the CPU's bits" all_pass timeout 60 "$tests" '[gpu][ranks]'
  else
    skip "collectives on two GPUs" "one GPU"
  fi
  check "replay: the CPU's bits" replay_alike cuda 1
  check "replay with offload: the CPU's bits" replay_alike cuda 1 \
    --set zero_optimization.offload_optimizer.device=cpu \
    --set zero_optimization.offload_param.device=cpu
  check "replay on 2 ranks: the CPU's bits" replay_alike cuda 2
  if [[ -x $bin/cuda_mlp ]]; then
    check "Muon: the CPU's values" all_pass timeout 60 "$tests" '[gpu][cublas]'
    check "cuda_mlp learns" mlp_learns
  else
    skip "Muon and cuda_mlp" "no cuBLAS"
  fi
  if ! command -v compute-sanitizer >/dev/null; then
    skip compute-sanitizer "not installed"
    return
  fi
  for tool in memcheck synccheck; do
    check "compute-sanitizer $tool" all_pass timeout 90 compute-sanitizer --tool $tool \
      --error-exitcode 1 --report-api-errors no "$tests" "$alone"
  done
}

# check_speed DEVICE
check_speed() {
  check "kernels and step on $1" timeout 90 "$bin/bench_cuda" "$1" || return
  local ours=$log theirs whole
  [[ $1 == cpu ]] || figures accumulate accumulate{," 2 slices"," 8 slices"}" with norm" AdamW
  if ! "$python" -c 'import torch' 2>/dev/null; then
    skip "PyTorch's step" "not installed"
  elif check "PyTorch's step on $1" timeout 90 "$python" "$root/bench/cuda/torch_step.py" "$1" &&
    [[ $1 == cuda ]]; then
    figures
    theirs=$(value_of "PyTorch's step" "$log")
    # PyTorch's time has its pass for the norm, so the target is for ours with one.
    whole=$(value_of "step with a pass for the norm" "$ours")
    figure "norm, clip and step" "$(ratio "$theirs" "$whole")" "x PyTorch" 1.3
    figure "the same, with the norm taken earlier" \
      "$(ratio "$theirs" "$(value_of step "$ours")")" "x PyTorch"
  fi
}

nvlink_joins_all() {
  local links
  links=$(nvidia-smi topo -m | grep '^GPU' | grep -oE 'NV[0-9]+' | wc -l)
  ((gpus <= 8 && links == gpus * (gpus - 1)))
}

# all_reduce_through ROUTE RANKS   zerort falls back on NCCL in silence, so the route is read back.
all_reduce_through() {
  on_ranks "$2" "$bin/bench_cuda" || return
  [[ $(value_of "through $1" "$log") != "$2" ]] || return 0
  echo "the all-reduce did not go through $1"
  [[ $1 == NCCL ]] || nvlink_joins_all || excuse="it needs at most 8 GPUs, all joined by NVLink"
  return 1
}

check_collectives() {
  local ranks=$((gpus > 1 ? gpus : 2))
  ZERORT_PEER_MEMORY=0 check "all-reduce on $ranks ranks through NCCL" \
    all_reduce_through NCCL "$ranks" && figures
  if ((gpus > 1)); then
    ZERORT_PEER_MEMORY=1 check "all-reduce on $ranks ranks through peer memory" \
      all_reduce_through "peer memory" "$ranks" && figures
  else
    skip "all-reduce through peer memory" "one GPU"
  fi
}

if check build build_all; then
  check "the simulated GPU" all_pass timeout 120 "$tests" '~[gpu]~[no-gpu]'
  if ((gpus > 0)); then
    check_bits
    check_speed cuda
    check_collectives
    check bench_step on_ranks 1 "$bin/bench_step" --config "$root/bench/step.json" \
      --set zerort.device=cuda && row "  $(grep '^step' "$log" | tr -s ' ')" ""
  else
    # The same commands on the CPU show at least that this script and its programs work.
    check "replay on 2 ranks of the cpu" replay_alike cpu 2
    check_speed cpu
    check "all-reduce on 2 ranks of the cpu" on_ranks 2 "$bin/bench_cuda" cpu
    for name in "the CPU's bits on a GPU" compute-sanitizer "bandwidth and speed" NCCL; do
      skip "$name" "no GPU"
    done
  fi
fi

echo
((gpus == 0)) || nvidia-smi --query-gpu=name,driver_version --format=csv,noheader | uniq -c
printf '%s\n' "${rows[@]}"
echo "$SECONDS s in all, $skipped skipped"
exit $failed
