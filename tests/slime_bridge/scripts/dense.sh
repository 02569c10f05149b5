#!/bin/bash
# GRPO on a dense model.
source "$(dirname "$0")/common.sh"

launch --colocate --rollout-num-gpus-per-engine 2 "${ROLLOUT_ARGS[@]}" "${GRPO_ARGS[@]}" "$@"
