#!/bin/bash
# GRPO on prompts with images.
source "$(dirname "$0")/common.sh"

CKPT_ARGS=(--hf-checkpoint "$BASE/$MODEL" --load "$BASE/$MODEL" --save "$BASE/out" --megatron-to-hf-mode bridge)

launch --colocate --multimodal-keys '{"image": "pictures"}' "${ROLLOUT_ARGS[@]}" "${GRPO_ARGS[@]}" "$@"
