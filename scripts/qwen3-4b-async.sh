#!/usr/bin/env bash
# Qwen3-4B, fully async: 4 GPUs train while 4 generate. Arguments override the recipe: run.steps=10
exec bash "$(dirname "${BASH_SOURCE[0]}")/train.sh" qwen3-4b-async "$@"
