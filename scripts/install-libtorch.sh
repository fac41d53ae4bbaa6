#!/usr/bin/env bash
# Installs conda-forge's LibTorch for the CPU in DIR, unless it is there already. Needs micromamba.
# Then configure zerort with -DCMAKE_PREFIX_PATH=DIR.
set -euo pipefail

if [[ $# -ne 1 || $1 == -* ]]; then
  echo "usage: $0 DIR" >&2
  exit 2
fi
folder=$(realpath -m "$1")
version=2.13

# micromamba writes its history last, so a broken installation is not taken for a whole one.
if ! grep -qs "libtorch-$version" "$folder/conda-meta/history"; then
  micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
    "libtorch=$version.*=cpu*"
fi
echo "LibTorch $version is in $folder"
