#!/usr/bin/env bash
# Runs the tests on the newest Python on the PATH, or on PYTHON, with the newest release of each dependency.
# Flags go to pytest. The linters are left to test.sh, as their findings change with their versions.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/setup.sh
VENV=$(mktemp -d)
trap 'rm -rf "$VENV"' EXIT
touch "$VENV/no-constraints.txt"
PYTHON=${PYTHON:-$(compgen -c python3. | grep -xE 'python3\.[0-9]+' | sort -ruV) python3} CONSTRAINTS=$VENV/no-constraints.txt set_up "[dev]"
python -c 'import jax, platform; print("Python", platform.python_version(), "and jax", jax.__version__)'
pytest -q --thorough "${PYTEST_WORKERS[@]}" "$@"
