#!/usr/bin/env bash
# An adapter on Qwen3.5-9B, on one GPU of 80 GB. Arguments override the recipe.
exec bash "$(dirname "${BASH_SOURCE[0]}")/train.sh" qwen3.5-9b-lora "$@"
