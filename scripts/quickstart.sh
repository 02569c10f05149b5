#!/usr/bin/env bash
# Sets everything up and trains the quick-start recipe. Arguments override its config: run.steps=10
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

bash "$root/scripts/setup.sh"
# shellcheck source=/dev/null
source "${MILES_VENV:-$root/.venv}/bin/activate"
exec miles train quickstart "$@"
