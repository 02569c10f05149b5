#!/usr/bin/env bash
# Sets everything up, then runs the linters and the tests. Arguments go to pytest, with paths from the checkout's root.
# Without any, two processes share the tests.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# The GPU suite needs neither the other tests' programs nor the linters.
is_gpu_suite=false
[[ " $* " != *" -m gpu "* ]] || is_gpu_suite=true

options=(--dev)
if ! $is_gpu_suite; then
    bash "$root/scripts/test_packages.sh"
    ! command -v npm >/dev/null || options+=(--claude-code --codex)
fi
bash "$root/scripts/setup.sh" "${options[@]}"
# shellcheck source=/dev/null
source "${MILES_VENV:-$root/.venv}/bin/activate"
cd "$root"

! $is_gpu_suite || exec pytest -rPfE "$@"
set -x
ruff check .
ruff format --check .
mypy
lint-imports
(($# == 0)) || exec pytest "$@"
exec python -m tests.support.side_by_side
