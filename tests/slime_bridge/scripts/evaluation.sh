#!/bin/bash
# Evaluation on several sets, each with its own sampling and reward.
source "$(dirname "$0")/common.sh"

EVAL_ARGS=(--eval-interval 20 --eval-config "$HERE/evaluation.yaml")
ROLLOUT_ARGS+=(--rollout-top-p 0.8 --rollout-max-context-len 16384)

launch --colocate "${EVAL_ARGS[@]}" "${ROLLOUT_ARGS[@]}" "${GRPO_ARGS[@]}" "$@"
