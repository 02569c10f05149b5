#!/usr/bin/env bash
# Qwen3.5-4B on one node of 8 GPUs. Arguments override the recipe.
exec bash "$(dirname "${BASH_SOURCE[0]}")/train.sh" qwen3.5-4b "$@"
