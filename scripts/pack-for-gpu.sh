#!/usr/bin/env bash
# Packs for a GPU host that is offline and has only a compiler, nvcc, CMake and NCCL.
# It copies this machine's Debian packages of the dependencies into .cache/gpu-dependencies, which
# git ignores and gpu-check.sh uses. Take the checkout with that folder, or else the archive of both:
#   tar xf zerort-gpu.tar.gz && zerort/scripts/gpu-check.sh
# usage: scripts/pack-for-gpu.sh [ARCHIVE]
set -euo pipefail
if (($# > 1)) || [[ ${1:-} == -* ]]; then
  echo "usage: $0 [ARCHIVE]" >&2
  exit 2
fi
root=$(cd "$(dirname "$0")/.." && pwd)
archive=${1:-$root/build/zerort-gpu.tar.gz}
dependencies=.cache/gpu-dependencies
packages=(catch2 libcli11-dev libeigen3-dev libfmt-dev libhwy-dev libspdlog-dev liburing-dev
          libxxhash-dev nlohmann-json3-dev)

rm -rf "${root:?}/$dependencies"
mkdir -p "$root/$dependencies" "$(dirname "$archive")"
# A development package has only a link to its shared library, whose files lie beside that link.
dpkg -L "${packages[@]}" | grep -E '^/usr/(include|lib|share/(cmake|eigen3))/' |
  while read -r path; do
    if [[ $path == *.so ]]; then printf '%s\n' "$path"*; elif [[ -f $path ]]; then echo "$path"; fi
  done | sed 's|^/usr/||' | sort -u | tar -C /usr -T - -c | tar -C "$root/$dependencies" -x

{ git -C "$root" ls-files -z && printf '%s\0' $dependencies; } |
  tar -C "$root" --null -T - --transform 's|^|zerort/|S' -czf "$archive"
du -sh --apparent-size "$root/$dependencies" "$archive"
