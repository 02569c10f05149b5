#!/usr/bin/env bash
# Sets everything up and trains the quick-start recipe. Arguments override its config: run.steps=10
exec bash "$(dirname "${BASH_SOURCE[0]}")/train.sh" quickstart "$@"
