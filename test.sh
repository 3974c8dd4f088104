#!/usr/bin/env bash
# Installs what is needed and runs the checks. Flags go to pytest; --quick runs fewer tests, and --thorough all of them.
set -euo pipefail
cd "$(dirname "$0")"
source scripts/setup.sh
set_up "[dev]"
ruff check .
ruff format --check .
(mypy && lint-imports --no-logo) &  # these use one core, so the tests start beside them
checks=$!
pytest -q "${PYTEST_WORKERS[@]}" "$@"
wait $checks || { echo "mypy or import-linter failed; see above" >&2; exit 1; }
