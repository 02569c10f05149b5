#!/usr/bin/env bash
# Qwen3.5-35B-A3B on two nodes of 8 GPUs. Start scripts/node.sh on both, then run this on one of them,
# with the same RAY_AUTH_TOKEN. Arguments override the recipe.
#
#   scripts/qwen3.5-35b-a3b.sh cluster.address=10.0.0.1:6379
exec bash "$(dirname "${BASH_SOURCE[0]}")/train.sh" qwen3.5-35b-a3b "$@"
