#!/bin/bash
# On-policy distillation, beside a reward.
source "$(dirname "$0")/common.sh"

OPD_ARGS=(--use-opd --opd-type megatron --opd-kl-coef 0.5 --opd-teacher-load "$BASE/teacher_torch_dist")

launch --colocate "${OPD_ARGS[@]}" "${ROLLOUT_ARGS[@]}" "${GRPO_ARGS[@]}" "$@"
