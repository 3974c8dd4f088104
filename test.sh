#!/usr/bin/env bash
# Installs what is needed and runs every check. Flags go to pytest; --quick leaves out the slow tests.
set -euo pipefail
cd "$(dirname "$0")"
source scripts/setup.sh
set_up "[dev]"
ruff check .
ruff format --check .
mypy
lint-imports --no-logo
pytest -q "${PYTEST_WORKERS[@]}" "$@"
