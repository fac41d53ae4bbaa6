#!/usr/bin/env bash
# Checks formatting, layering and Python, and runs clang-tidy on what build/ compiles.
# With a pattern, it runs only clang-tidy, on the translation units whose paths match.
set -euo pipefail
cd "$(dirname "$0")/.."

tidy() {
  sed -n 's/^ *"file": "\(.*\.\(cpp\|cxx\)\)",\?$/\1/p' build/compile_commands.json |
    sort -u | grep -E "$1" |
    xargs -r -P "$(nproc)" -n 1 clang-tidy-22 -p build --quiet --config-file=.clang-tidy \
      --header-filter="^$PWD/" --extra-arg=-Wno-everything 2> >(grep -v ' generated\.$' >&2)
}

# Each folder may include itself and the layers before it; users of the API include no layer.
check_layers() {
  local later='base|device|memory|comm|optimizer|checkpoint|runtime|cli' folder
  for folder in 'include integrations examples' base device memory comm optimizer checkpoint runtime; do
    later=${later#"$folder|"}
    # shellcheck disable=SC2086
    if git grep -nE "#include [\"<]($later)/" -- $folder; then
      echo "These lines include a layer that $folder must not know." >&2
      return 1
    fi
  done
}

check_python() {
  local tools=build/lint-venv
  if [[ ! -x $tools/bin/mypy ]]; then
    python3 -m venv $tools
    $tools/bin/pip install --quiet --disable-pip-version-check 'ruff==0.17.*' 'mypy==2.5.*'
  fi
  git ls-files -z '*.py' | xargs -0 $tools/bin/ruff check
  git ls-files -z '*.py' | xargs -0 $tools/bin/ruff format --check
  git ls-files -z '*.py' ':!tests' | xargs -0 $tools/bin/mypy
}

if (($#)); then
  tidy "$1"
  exit
fi
git ls-files -z '*.cpp' '*.hpp' '*.cu' '*.cuh' | xargs -0 clang-format-19 --dry-run --Werror
check_layers
check_python
tidy .
