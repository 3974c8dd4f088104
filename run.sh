#!/usr/bin/env bash
# Installs what is needed and trains the quickstart. Flags go to `worldmodel train`.
set -euo pipefail
source "$(dirname "$0")/scripts/setup.sh"
set_up ""
exec worldmodel train quickstart "$@"
