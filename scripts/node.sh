#!/usr/bin/env bash
# Runs one node of a Ray cluster until it is signalled. Every node, and `miles train`, needs the same RAY_AUTH_TOKEN.
#
#   head:    scripts/node.sh --ip 10.0.0.1
#   others:  scripts/node.sh --ip 10.0.0.2 --join 10.0.0.1:6379
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

bash "$root/scripts/setup.sh"
# shellcheck source=/dev/null
source "${MILES_VENV:-$root/.venv}/bin/activate"
exec python -P -m miles.cluster.node "$@"
