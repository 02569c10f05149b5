#!/usr/bin/env bash
# Sets everything up, then prints the main tables of docs/performance.md for this machine: on one GPU if it has any.
# Arguments go to benchmarks/against_trl.py.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

bash "$root/scripts/setup.sh"
# shellcheck source=/dev/null
source "${MILES_VENV:-$root/.venv}/bin/activate"
device=$(python -c 'from miles.devices.host import resolve_device; print(resolve_device("auto"))')
visible=${CUDA_VISIBLE_DEVICES-0}
export CUDA_VISIBLE_DEVICES=${visible%%,*}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

python "$root/benchmarks/against_trl.py" --device "$device" "$@"
cd "$root"
python benchmarks/memory.py miles train quickstart "run.dir=$scratch/quickstart"
python -m benchmarks.trainer_gpu
python -m benchmarks.growth --device "$device"
python -m benchmarks.scale
