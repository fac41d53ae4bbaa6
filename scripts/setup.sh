#!/usr/bin/env bash
# Installs what the build needs, and any further packages named, on Debian or Ubuntu.
set -euo pipefail

packages=(g++ cmake ninja-build libhwy-dev libeigen3-dev nlohmann-json3-dev libspdlog-dev libfmt-dev
          libcli11-dev liburing-dev libxxhash-dev catch2 "$@")

if ! command -v dpkg-query >/dev/null; then
  echo "This is not Debian or Ubuntu, so nothing is installed. The build needs: ${packages[*]}" >&2
  exit 0
fi

missing=()
for package in "${packages[@]}"; do
  status=$(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null || true)
  [[ $status == installed* ]] || missing+=("$package")
done
((${#missing[@]})) || exit 0

as_root=()
((EUID == 0)) || as_root=(sudo)
echo "Installing ${missing[*]}" >&2
"${as_root[@]}" apt-get update -qq
# Catch2 3 has its headers and CMake files in a package of their own.
if [[ " ${missing[*]} " == *" catch2 "* ]] && apt-cache show libcatch2-dev >/dev/null 2>&1; then
  missing+=(libcatch2-dev)
fi
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
  apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
