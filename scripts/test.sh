#!/usr/bin/env bash
# Sets everything up, and runs the tests. Arguments go to ctest: -L runtime runs one folder's.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/build.sh
exec ctest --test-dir build --parallel "$(nproc)" --output-on-failure --no-tests=error "$@"
