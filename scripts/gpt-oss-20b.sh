#!/usr/bin/env bash
# gpt-oss-20b on one node of 8 GPUs. Arguments override the recipe.
exec bash "$(dirname "${BASH_SOURCE[0]}")/train.sh" gpt-oss-20b "$@"
