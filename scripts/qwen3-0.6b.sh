#!/usr/bin/env bash
# Qwen3-0.6B on GSM8K, on one GPU. Arguments override the recipe: run.steps=10
exec bash "$(dirname "${BASH_SOURCE[0]}")/train.sh" qwen3-0.6b "$@"
