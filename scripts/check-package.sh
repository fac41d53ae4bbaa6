#!/usr/bin/env bash
# Builds a project outside the checkout against zerort, and trains it on two ranks at each stage.
set -euo pipefail

usage() {
  cat >&2 <<END
usage: $0 BUILD_DIR [--deb | --tarball | --fetch] [--torch LIBTORCH_DIR] [-- CMAKE_FLAG...]

With no flag, it uses what cmake --install installs from BUILD_DIR.
  --deb, --tarball  what CPack makes of BUILD_DIR, unpacked into a temporary folder
  --fetch           the checkout's last commit, through FetchContent, which compiles it all
  --torch           also uses zerort::eigen and zerort::torch
END
  exit 2
}

fail() {
  echo "$0: $*" >&2
  exit 1
}

# Shows a command's output only if it fails.
quietly() {
  "$@" >"$work/log" 2>&1 || { cat "$work/log" >&2 && fail "failed: $*"; }
}

# Each exported name must be in namespace zerort, and made of words that the headers declare.
check_exports() {
  local library symbols word
  library=$(find "$prefix" -name 'libzerort.so.*.*.*')
  readelf -d "$library" | grep -c 'SONAME.*libzerort\.so\.[0-9]' >/dev/null ||
    fail "the library has no versioned name"
  symbols=$(nm -DC --defined-only "$library" | cut -d' ' -f3- |
    sed -E '/^ZERORT_/d; s/^(typeinfo|typeinfo name|vtable) for //; s/[([@].*//')
  if grep -vE '^zerort::(\w+::)?[~a-zA-Z_0-9=]+$' <<<"$symbols" >&2; then
    fail "the library exports these names, which are not zerort's classes and functions"
  fi
  for word in $(grep -oE '\w+' <<<"$symbols" | sort -u); do
    grep -qw "$word" "$prefix"/include/zerort/*.hpp || fail "the library exports $word"
  done
}

check_headers() {
  local headers
  headers=$("${CXX:-c++}" -std=c++20 -I"$prefix/include" -M "$work/source/network.cpp")
  if grep -E '/(spdlog|fmt|nlohmann|hwy|CLI|Eigen)/|/(xxhash|omp|mpi|nccl|cuda\w*)\.h' \
    <<<"$headers" >&2; then
    fail "the public headers include these private dependencies"
  fi
}

[[ $# -ge 1 && -f $1/CMakeCache.txt ]] || usage
build=$(realpath "$1")
shift
root=$(realpath "$(dirname "$0")/..")
way=install
libtorch=
flags=()
while [[ $# -gt 0 ]]; do
  case $1 in
    --deb | --tarball | --fetch) way=${1#--} ;;
    --torch) [[ $# -ge 2 ]] || usage; shift; libtorch=$(realpath "$1") ;;
    --) shift; flags=("$@"); break ;;
    *) usage ;;
  esac
  shift
done

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r "$root/tests/package/consumer" "$work/source"
prefix=$work/prefix

case $way in
  install)
    quietly cmake --install "$build" --prefix "$prefix" ;;
  deb)
    quietly cpack --config "$build/CPackConfig.cmake" -G DEB -B "$work"
    dpkg-deb --field "$work"/*.deb Package Version Depends
    dpkg-deb --extract "$work"/*.deb "$work/root"
    prefix=$work/root/usr ;;
  tarball)
    quietly cpack --config "$build/CPackConfig.cmake" -G TGZ -B "$work"
    mkdir "$prefix"
    tar -xf "$work"/*.tar.gz -C "$prefix" --strip-components=1 ;;
  fetch)
    flags+=("-DZERORT_GIT_URL=file://$root" "-DZERORT_GIT_TAG=$(git -C "$root" rev-parse HEAD)") ;;
esac
if [[ $way != fetch ]]; then
  check_exports
  check_headers
fi

quietly cmake -S "$work/source" -B "$work/build" "-DCMAKE_PREFIX_PATH=$prefix${libtorch:+;$libtorch}" \
  ${libtorch:+-DWITH_INTEGRATIONS=ON} "${flags[@]}"
quietly cmake --build "$work/build" --parallel "$(nproc)"
quietly ctest --test-dir "$work/build" --no-tests=error --timeout 120 --output-on-failure
echo "An outside project trains on two ranks at each stage ($way)."
