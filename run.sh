#!/usr/bin/env bash
# Installs what is needed and learns Pendulum with the recommended agent. Flags go to `worldmodel train`.
set -euo pipefail
source "$(dirname "$0")/scripts/setup.sh"
set_up ""
exec worldmodel train --env gymnax/Pendulum-v1 --set steps=2000 "$@"
