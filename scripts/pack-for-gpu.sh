#!/usr/bin/env bash
# Packs the sources and this machine's Debian packages of their dependencies, for a GPU host that is
# offline and has only a compiler, nvcc, CMake and NCCL. There:
#   tar xf zerort-gpu.tar.gz && zerort/scripts/gpu-check.sh
# usage: scripts/pack-for-gpu.sh [ARCHIVE]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
archive=${1:-$root/build/zerort-gpu.tar.gz}
packages=(catch2 libcli11-dev libeigen3-dev libfmt-dev libhwy-dev libspdlog-dev libxxhash-dev
          nlohmann-json3-dev)
limit=$((50 << 20))

stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT
mkdir -p "$stage/zerort/dependencies" "$(dirname "$archive")"
git -C "$root" ls-files -z | tar -C "$root" --null -T - -c | tar -C "$stage/zerort" -x

# A development package has only a link to its shared library, whose files lie beside that link.
dpkg -L "${packages[@]}" | grep -E '^/usr/(include|lib|share/(cmake|eigen3))/' |
  while read -r path; do
    if [[ $path == *.so ]]; then printf '%s\n' "$path"*; elif [[ -f $path ]]; then echo "$path"; fi
  done | sed 's|^/usr/||' | sort -u | tar -C /usr -T - -c | tar -C "$stage/zerort/dependencies" -x

tar -C "$stage" -czf "$archive" zerort
bytes=$(stat -c %s "$archive")
echo "$archive: $((bytes >> 10)) KiB"
if ((bytes > limit)); then
  echo "that is more than $((limit >> 20)) MiB" >&2
  exit 1
fi
