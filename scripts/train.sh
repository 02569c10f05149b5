#!/usr/bin/env bash
# Sets everything up, then becomes `miles train` with these arguments, so that signals reach the driver.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

bash "$root/scripts/setup.sh"
# shellcheck source=/dev/null
source "${MILES_VENV:-$root/.venv}/bin/activate"
exec miles train "$@"
