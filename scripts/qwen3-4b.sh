#!/usr/bin/env bash
# Qwen3-4B on 8 GPUs, which the trainer and the engines share. Arguments override the recipe: run.steps=10
exec bash "$(dirname "${BASH_SOURCE[0]}")/train.sh" qwen3-4b "$@"
