#!/usr/bin/env bash
# Installs what is needed and runs every check. Flags go to pytest.
set -euo pipefail
cd "$(dirname "$0")"
source scripts/setup.sh
set_up "[dev]"
ruff check .
ruff format --check .
mypy
lint-imports --no-logo
pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder "$@"
