#!/usr/bin/env bash
# Arguments go to `miles train`, unless they start with `miles`, `python` or `bash`.
set -eu

# For a --user that has no account. Not in the image's ENV, which Pyxis and Apptainer would put before the user's own.
export HOME=/home/miles USER=${USER:-miles}

case ${1-} in
    miles | python | bash) exec "$@" ;;
esac

# Overrides alone change the quick start, unless they name a model or a run to resume.
recipe=()
[[ ${1-} != *=* ]] || recipe=(quickstart)
for word in "$@"; do
    if [[ $word == model.path=* || ($word == run.dir=* && -e ${word#*=}/run.json) ]]; then recipe=(); fi
done
exec miles train "${recipe[@]}" "$@"
