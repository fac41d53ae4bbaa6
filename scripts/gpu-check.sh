#!/usr/bin/env bash
# Builds, tests and benchmarks the CUDA back end, and prints each row as it ends. docs/cuda.md
# describes the rows. Exits with 1 if a check fails, is not reached, or misses its target.
# shellcheck disable=SC2317  # Functions are called through check() and by a part's name.
set -uo pipefail

all_parts=(bits ranks torch speed sanitizer)
usage() {
  cat <<END
usage: scripts/gpu-check.sh [--part NAME]... [--logs FOLDER] [--seconds N] [BUILD FOLDER]
  --part NAME    ${all_parts[*]}; by default all, in that order
  --logs FOLDER  gets summary.txt and a log for each part; by default BUILD FOLDER/gpu-check
  --seconds N    the longest that a part may take, with its build; by default 570
  BUILD FOLDER   by default build/gpu
END
}
refuse() {
  { echo "gpu-check.sh: $1" && usage; } >&2
  exit 2
}

parts=() logs='' build='' part_seconds=570
while (($#)); do
  case $1 in
    --part | --logs | --seconds) [[ -n ${2:-} ]] || refuse "$1 needs a value" ;;&
    --part) parts+=("$2") && shift ;;
    --logs) logs=$2 && shift ;;
    --seconds) part_seconds=$2 && shift ;;
    -h | --help) usage && exit ;;
    -*) refuse "there is no option $1" ;;
    *) [[ -z $build ]] || refuse "there are two build folders, $build and $1"; build=$1 ;;
  esac
  shift
done
((${#parts[@]})) || parts=("${all_parts[@]}")
for part in "${parts[@]}"; do
  printf '%s\n' "${all_parts[@]}" | grep -qxF -- "$part" || refuse "there is no part '$part'"
done
[[ $part_seconds =~ ^[1-9][0-9]*$ ]] || refuse "--seconds is $part_seconds; it must be above 0"

root=$(cd "$(dirname "$0")/.." && pwd)
build=$(realpath -m "${build:-$root/build/gpu}")
logs=${logs:-$build/gpu-check}
mkdir -p "$logs" && touch "$logs/summary.txt" || exit 2
scratch=$(mktemp -d)
dependencies=$root/.cache/gpu-dependencies
python=${PYTHON:-python3}
gpus=$(timeout 20 nvidia-smi -L 2>/dev/null | grep -c '^GPU')
device=$( ((gpus > 0)) && echo cuda || echo cpu)
export root build scratch dependencies python gpus device
# An installed toolkit is often not on the PATH.
export PATH=$PATH${CUDA_HOME:+:$CUDA_HOME/bin}:/usr/local/cuda/bin
export NCCL_DEBUG=${NCCL_DEBUG:-WARN}
if [[ -d $dependencies ]]; then
  export LD_LIBRARY_PATH=$dependencies/lib/$HOSTTYPE-linux-gnu${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi

# ---- Commands. Each runs in a process of its own, under check().

# excuse REASON   Ends a command, whose row then counts as skipped.
excuse() {
  echo "$1"
  exit 77
}

# The folder of an installed Python package, found without the time that an import takes.
package() {
  "$python" -c 'import importlib.util as u, sys
print(list(u.find_spec(sys.argv[1]).submodule_search_locations)[0])' "$1" 2>/dev/null
}

# configure FOLDER OPTION...   A folder that is configured already stays as it is.
configure() {
  [[ ! -f $1/CTestTestfile.cmake ]] || return 0
  local options=(-DZERORT_CUDA=ON -DZERORT_MPI=OFF -DCMAKE_UNITY_BUILD=ON) wheels cublas
  ! command -v ninja >/dev/null || options+=(-G Ninja)
  ((gpus == 0)) || options+=(-DCMAKE_CUDA_ARCHITECTURES=native)
  # PyTorch's wheels bring NCCL and cuBLAS, which a small toolkit lacks.
  if wheels=$(package nvidia); then
    options+=("-DNCCL_ROOT=${NCCL_ROOT:-$wheels/nccl}")
    cublas=$(find "$wheels" -name cublas_v2.h -printf '%h' -quit)
    if [[ -n $cublas ]] && ! nvcc -E -x c++ -include cublas_v2.h /dev/null &>/dev/null; then
      options+=("-DCUBLAS_INCLUDE_DIR=$cublas" "-DCMAKE_CXX_FLAGS=-idirafter $cublas"
                "-DCMAKE_LIBRARY_PATH=$cublas/../lib")
    fi
  fi
  cmake -S "$root" -B "$1" "${options[@]}" "${@:2}" && return
  rm -f "$1/CTestTestfile.cmake" # So that the next run tries again.
  return 1
}

has_target() { grep -q "/CMakeFiles/$1.dir$" "$build/CMakeFiles/TargetDirectories.txt" 2>/dev/null; }

# build_targets TARGET...   cuda_mlp is left out where the toolkit has no cuBLAS.
build_targets() {
  configure "$build" -DZERORT_TORCH=OFF "-DCMAKE_PREFIX_PATH=$dependencies" || return
  local target targets=()
  for target; do
    [[ $target == cuda_mlp ]] && ! has_target cuda_mlp || targets+=("$target")
  done
  cmake --build "$build" -j "$(nproc)" --target "${targets[@]}"
}

# build_with_pytorch FOLDER   Apart, so that a PyTorch that does not configure spoils no other part.
build_with_pytorch() {
  # PyTorch's wheels export a std::filesystem::remove_all that crashes, so libstdc++ must come first.
  configure "$1" -DZERORT_TORCH=ON "-DCMAKE_PREFIX_PATH=$(package torch);$dependencies" \
    -DCMAKE_EXE_LINKER_FLAGS=-Wl,--push-state,--no-as-needed,-lstdc++,--pop-state &&
    cmake --build "$1" -j "$(nproc)" --target torch_tests
}

# passes COMMAND...   Catch2 also exits with 0 if its tests skip themselves, or if none matches.
# Where there is a GPU, only a missing cuBLAS excuses a test.
passes() {
  local reason
  "$@" | tee "$scratch/catch" || return
  if reason=$(sed -n 's/^SKIPPED: //p' "$scratch/catch" | grep -m 1 .); then
    ((gpus > 0)) && [[ $reason != *"needs cuBLAS"* ]] && return 1
    excuse "$reason"
  fi
  grep -q '^All tests passed ([1-9]' "$scratch/catch"
}
cuda_cases() { passes "$build/tests/cuda/cuda_tests" "$1"; }

# on_ranks N COMMAND...   With too few GPUs all take the first, and each tells NCCL that it is on a
# host of its own.
on_ranks() {
  local command=("${@:2}")
  if (($1 > gpus && gpus > 0)); then
    local visible=${CUDA_VISIBLE_DEVICES:-0}
    # shellcheck disable=SC2016
    command=(env NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 "CUDA_VISIBLE_DEVICES=${visible%%,*}"
             bash -c 'NCCL_HOSTID=rank$ZERORT_RANK exec "$@"' - "${command[@]}")
  fi
  "$build/bin/zerort" launch -n "$1" "${command[@]}"
}

# ranks_check N CHECK
ranks_check() {
  [[ -x $build/tests/cuda/cuda_ranks ]] || excuse "the build found no libnccl.so.2; set NCCL_ROOT"
  on_ranks "$1" "$build/tests/cuda/cuda_ranks" "$2" "$device" 2>&1 | tee "$scratch/ranks" && return
  ! grep -q "needs cuBLAS" "$scratch/ranks" || excuse "no cuBLAS"
  return 1
}

# replay_alike RANKS [OPTION]...   Stage 3 of a recorded run, against one rank on the CPU.
replay_alike() {
  local runs=$root/tests/data/deepspeed-runs
  local replay=("$build/bin/replay" --config "$runs/adamw-stage3/config.json"
                --trace "$runs/trace.safetensors" --set zerort.timeout_seconds=40)
  rm -f "$scratch/expected" "$scratch/found"
  on_ranks 1 "${replay[@]}" --out "$scratch/expected" &&
    on_ranks "$1" "${replay[@]}" --out "$scratch/found" --set "zerort.device=$device" "${@:2}" &&
    cmp "$scratch/expected" "$scratch/found"
}

mlp_learns() {
  has_target cuda_mlp || excuse "the toolkit has no cuBLAS"
  on_ranks 1 "$build/bin/cuda_mlp" --config "$root/examples/cuda_mlp/config.json" |
    awk '{ print } NR == 1 { first = $4 } END { exit !(NR > 1 && $4 < first / 2) }'
}

pytorch_step() {
  package torch >/dev/null || excuse "$python has no PyTorch"
  "$python" "$root/bench/cuda/torch_step.py" "$device"
}

# collectives_through ROUTE RANKS   zerort falls back on NCCL in silence, so the route is read back.
collectives_through() {
  [[ $1 != NCCL ]] || export ZERORT_PEER_MEMORY=0
  on_ranks "$2" "$build/bin/bench_cuda" "$device" | tee "$scratch/route" || return
  ((gpus == 0)) || grep -q "^through $1" "$scratch/route" && return
  echo "the collectives did not go through $1"
  local links
  links=$(nvidia-smi topo -m | grep '^GPU' | grep -oE 'NV[0-9]+' | wc -l)
  [[ $1 == NCCL ]] || ((gpus <= 8 && links == gpus * (gpus - 1))) ||
    excuse "it needs at most 8 GPUs, all joined by NVLink"
  return 1
}

under_sanitizer() {
  command -v compute-sanitizer >/dev/null || excuse "compute-sanitizer is not installed"
  passes compute-sanitizer --tool "$1" --error-exitcode 1 --report-api-errors no --print-limit 20 \
    "$build/tests/cuda/cuda_tests" '[gpu]~[ranks]~[cublas]~[nccl]'
}

describe_host() {
  git -C "$root" log -1 --format='commit %h' 2>/dev/null
  ((gpus == 0)) || nvidia-smi --query-gpu=name,driver_version --format=csv,noheader | uniq -c
  nvcc --version | tail -n 1
  echo "$(c++ --version | head -n 1), $(cmake --version | head -n 1), $(nproc) cores"
}

# shellcheck disable=SC2046
export -f $(compgen -A function)

# ---- Rows.

failed=0 skipped=0 running=
say() { tee -a "$logs/summary.txt"; }
row() { printf '%-58s %-16s %s\n' "$1" "$2" "${3:-}" | sed 's/ *$//' | say; }
fail() {
  row "$@"
  failed=$((failed + 1))
}
skip() {
  row "$1" skipped "$2"
  skipped=$((skipped + 1))
}
trap 'rm -rf "$scratch"' EXIT
trap '[[ -z $running ]] || kill "$running"; row "${name:-}" INTERRUPTED; exit 130' INT TERM HUP

# The last check's output. It goes straight into the log, so that a kill loses none of it.
output() { tail -c "+$((output_start + 1))" "$log"; }

# check NAME SECONDS COMMAND...   Succeeds if the command does.
check() {
  local name=$1 start=$SECONDS limit=$(($2 < deadline - SECONDS ? $2 : deadline - SECONDS)) status
  echo "==== $name" >>"$log"
  output_start=$(stat -c %s "$log")
  if ((limit <= 0)); then
    fail "$name" "NOT RUN" "the part's $part_seconds s are used up"
    return 1
  fi
  # timeout ends the command's whole process group.
  timeout -k 5 "$limit" stdbuf -oL bash -uo pipefail -c '"$@"' - "${@:3}" >>"$log" 2>&1 &
  running=$!
  wait "$running" 2>/dev/null
  status=$?
  kill -KILL -- "-$running" 2>/dev/null # Whatever has outlived it would hold the GPU.
  running=
  if (($(stat -c %s "$log") - output_start > 1000000)); then
    { output | head -c 500000; echo " [...]"; output | tail -c 500000; } >"$scratch/cut"
    truncate -s "$output_start" "$log" && cat "$scratch/cut" >>"$log"
  fi
  case $status in
    0) row "$name" ok "$((SECONDS - start)) s" && return ;;
    77) skip "$name" "$(output | tail -n 1)" && return 1 ;;
    124) fail "$name" "TIMED OUT" "after $limit s; see $log" ;;
    *) fail "$name" FAILED "exit status $status; see $log" ;;
  esac
  output | grep . | tail -n 15 | cut -c 1-200 | sed 's/^/    | /' | say
  return 1
}

# on_gpu NAME SECONDS COMMAND...
on_gpu() {
  ((gpus > 0)) || { skip "$1" "no GPU" && return 1; }
  check "$@"
}

# on_device NAME SECONDS COMMAND...   With no GPU, the CPU shows at least that the command works.
on_device() {
  ((gpus > 0)) || { skip "$1" "no GPU" && set -- "  the same on the CPU" "${@:2}"; }
  check "$@"
}

# figure NAME VALUE UNIT [LEAST]   What is not a number misses.
figure() {
  if [[ -z ${4:-} ]]; then
    row "  $1" "$2 $3"
  elif [[ $2 == [0-9]* ]] && awk "BEGIN { exit !($2 >= $4) }"; then
    row "  $1" "$2 $3" "meets $4"
  else
    fail "  $1" "$2 $3" "MISSES $4"
  fi
}

value_of() { output | awk -F '\t' -v name="$1" '$1 == name { print $2 }'; }
ratio() { awk -v a="$1" -v b="$2" 'BEGIN { if (a > 0 && b > 0) printf "%.3f", a / b }'; }

# figures [KERNEL]...   What the last benchmark printed. Each KERNEL must be there, at 90% or more.
figures() {
  ((gpus > 0)) || return 0
  local name value unit plain
  for name; do figure "$name" "$(value_of "$name")" "% of copy" 90; done
  while IFS=$'\t' read -r name value unit; do
    [[ -n $unit && $name != *"plain NCCL" && $(printf '|%s|' "$@") != *"|$name|"* ]] || continue
    plain=$(value_of "$name by plain NCCL")
    row "  $name" "$value $unit" "${plain:+$(ratio "$value" "$plain") x the $plain us of plain NCCL}"
  done < <(output)
}

# ---- Parts. Each builds what it needs, since it may have a fresh host to itself.

part_bits() {
  check build 400 build_targets cuda_tests zerort_cli replay cuda_mlp || return
  # A fault on the GPU spoils the rest of its process, so each of these has its own.
  check "memory, streams and threads" 30 cuda_cases 'on a GPU any thread*,on a GPU host memory*'
  check "every kernel: the CPU's bits" 60 cuda_cases 'on a GPU every kernel*'
  check "training at each stage and offload: the CPU's bits" 60 cuda_cases 'on a GPU training*'
  check "the peer kernel, playing three ranks" 30 cuda_cases 'on a GPU the peer kernels*'
  check "NCCL on one rank: each sum, all-gather and transfers" 60 cuda_cases '[gpu][nccl]'
  on_device "replay: the CPU's bits" 30 replay_alike 1
  on_device "replay with offload: the CPU's bits" 30 replay_alike 1 \
    --set zero_optimization.offload_optimizer.device=cpu \
    --set zero_optimization.offload_param.device=cpu
  check "Muon in BF16: the CPU's values" 30 cuda_cases '[gpu][cublas]'
  on_device "Muon on three shapes: the CPU's values" 30 ranks_check 1 muon
  on_gpu "cuda_mlp learns" 30 mlp_learns
  check "the simulated GPU" 120 cuda_cases '~[gpu]~[no-gpu]~*on 64 ranks'
}

part_ranks() {
  check build 400 build_targets cuda_tests zerort_cli replay || return
  on_gpu "CUDA IPC between two processes: the CPU's bits" 45 ranks_check 2 ipc
  on_gpu "world_from_nccl on one rank" 30 ranks_check 1 world_from_nccl
  ((gpus == 0 || gpus >= 4)) || row "(Ranks that outnumber the GPUs share one, which NCCL does not support.)" ""
  on_device "replay on two ranks: the CPU's bits" 60 replay_alike 2
  on_device "native and ncclAvg on two ranks" 100 ranks_check 2 native
  on_device "Muon on two ranks: the CPU's values" 60 ranks_check 2 muon
  on_device "hierarchical on two hosts of two: the CPU's bits" 120 ranks_check 4 hierarchical
  on_device "ranks out of step: named, and NCCL aborted" 60 ranks_check 2 out_of_step
  on_gpu "world_from_nccl on two ranks" 45 ranks_check 2 world_from_nccl
  if ((gpus > 1)); then
    check "collectives on two GPUs: the CPU's bits" 60 cuda_cases '[gpu][ranks]'
  else
    skip "collectives on two GPUs: the CPU's bits" "it needs two GPUs"
  fi
}

part_torch() {
  local folder=$build
  if package torch >/dev/null; then
    folder=$build/pytorch
    check "build with Python's PyTorch" 450 build_with_pytorch "$folder" || return
  elif has_target torch_tests; then
    check build 450 build_targets torch_tests || return
  else
    skip "the LibTorch adapter" "$python has no PyTorch, and the build has no LibTorch"
    return
  fi
  local tests=(passes "$folder/tests/torch/torch_tests")
  check "the adapter: torch::optim::AdamW's values" 60 "${tests[@]}" 'on a GPU a module matches*'
  check "the adapter on another stream" 60 "${tests[@]}" 'on a GPU a module trains on a stream*'
  check "the adapter resumes in BF16" 60 "${tests[@]}" 'on a GPU a BF16 module resumes*'
  check "  the same three on the CPU" 60 "${tests[@]}" 'the checks for a GPU pass on the CPU'
}

part_speed() {
  check build 400 build_targets zerort_cli bench_cuda bench_step || return
  local ranks=$((gpus > 1 ? gpus : 2)) step='' whole='' theirs
  if on_device "kernels and step" 60 "$build/bin/bench_cuda" "$device"; then
    figures accumulate accumulate{," 2 slices"," 8 slices"}" with norm" {,"compact "}AdamW
    step=$(value_of step)
    whole=$(value_of "step with a pass for the norm")
  fi
  if on_device "PyTorch's step" 60 pytorch_step && ((gpus > 0)); then
    figures
    theirs=$(value_of "PyTorch's step")
    # PyTorch's time has its pass for the norm, so the target is for ours with one.
    figure "norm, clip and step" "$(ratio "$theirs" "$whole")" "x PyTorch" 1.3
    figure "the same, with the norm taken earlier" "$(ratio "$theirs" "$step")" "x PyTorch"
  fi
  on_gpu bench_step 60 on_ranks 1 "$build/bin/bench_step" --config "$root/bench/step.json" \
    --set zerort.device=cuda && row "  $(output | grep '^step' | tr -s ' ')" ""
  # The figures of a benchmark that ran out of time still count.
  on_device "collectives on one rank" 45 "$build/bin/bench_cuda" "$device" collectives
  figures
  on_device "collectives on $ranks ranks through NCCL" 150 collectives_through NCCL "$ranks"
  figures
  if ((gpus > 1)); then
    check "collectives on $ranks ranks through peer memory" 60 \
      collectives_through "peer memory" "$ranks"
    figures
  else
    skip "collectives through peer memory" "it needs two GPUs"
  fi
}

part_sanitizer() {
  check build 400 build_targets cuda_tests || return
  on_gpu "compute-sanitizer memcheck" 200 under_sanitizer memcheck
  on_gpu "compute-sanitizer synccheck" 200 under_sanitizer synccheck
}

{ date && describe_host; } 2>&1 | say
for part in "${parts[@]}"; do
  log=$logs/$part.log
  deadline=$((SECONDS + part_seconds))
  : >"$log"
  printf '\n== %s\n' "$part" | say
  "part_$part"
done
printf '\n%d s in all, %d failed, %d skipped\n' "$SECONDS" "$failed" "$skipped" | say
exit $((failed > 0))
