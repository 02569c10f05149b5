#!/usr/bin/env bash
# Regenerates the locks in requirements/. Needs uv.
# Versions already locked are kept where they still fit. Arguments go to `uv pip compile`:
#     bash scripts/lock.sh --upgrade-package aiohttp
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if ! command -v uv >/dev/null; then
    echo "lock: uv is not on PATH. Install it with 'pip install uv'." >&2
    exit 2
fi

lock() {
    uv pip compile --quiet --python-version 3.11 --python-platform x86_64-manylinux_2_34 --no-annotate \
        --custom-compile-command "bash scripts/lock.sh" requirements/build.in requirements/dev.in "$@"
}

lock requirements/cpu.in --output-file requirements/cpu.lock "$@"
lock pyproject.toml --output-file requirements/gpu.lock "$@"

# Other people's programs, which tests run from environments of their own.
for wanted in requirements/outside/*.in; do
    python=$(sed -n '1s/^# Python //p' "$wanted")
    uv pip compile --quiet --python-version "${python:-3.11}" --python-platform x86_64-manylinux_2_34 --no-annotate \
        --custom-compile-command "bash scripts/lock.sh" "$wanted" --output-file "${wanted%.in}.lock" "$@"
done
