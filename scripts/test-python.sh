#!/usr/bin/env bash
# Builds the Python package in build/, installs it into build/python-venv, and runs its tests.
# Arguments go to pytest. The first run installs PyTorch and its clients there (some 6 GB).
set -euo pipefail
cd "$(dirname "$0")/.."
venv=$PWD/build/python-venv

scripts/setup.sh python3-venv python3-dev
if [[ ! -x $venv/bin/uv ]]; then
  python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check uv
fi
"$venv/bin/uv" pip install --quiet --python "$venv" -r tests/python/requirements.txt

CMAKE_ARGS="${CMAKE_ARGS:-} -DZERORT_PYTHON=ON -DPython_EXECUTABLE=$venv/bin/python" \
  scripts/build.sh zerort_python zerort_cli
packages=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
rm -rf "${packages:?}/zerort"
cmake --install build --component python --prefix "$packages" >/dev/null
exec "$venv/bin/python" -m pytest -q -p no:cacheprovider tests/python/test_jobs.py "$@"
