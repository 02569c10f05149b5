#!/usr/bin/env bash
# Qwen3-VL-4B on images, on one node of 8 GPUs. Arguments override the recipe.
exec bash "$(dirname "${BASH_SOURCE[0]}")/train.sh" qwen3-vl-4b "$@"
