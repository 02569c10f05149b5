#!/bin/bash
# An adapter, as radixark's scripts train one.
source "$(dirname "$0")/common.sh"

CKPT_ARGS=(--hf-checkpoint "$BASE/$MODEL" --megatron-to-hf-mode bridge --save "$BASE/out" --save-interval 50)
LORA_ARGS=(--lora-rank 32 --lora-alpha 32 --lora-dropout 0.0 --target-modules "all-linear")
SGLANG_ARGS=(
    --rollout-num-gpus-per-engine 1 --sglang-lora-backend triton --use-miles-router
    --router-health-success-threshold 1 --router-health-check-interval-secs 15 --router-health-failure-threshold 40
)
MISC_ARGS+=(
    --no-offload-train --no-offload-rollout --calculate-per-token-loss
    --dump-details "$BASE/details" --use-miles-dashboard --log-reward-category kind
)

launch --colocate "${LORA_ARGS[@]}" "${SGLANG_ARGS[@]}" "${ROLLOUT_ARGS[@]}" "${GRPO_ARGS[@]}" "$@"
