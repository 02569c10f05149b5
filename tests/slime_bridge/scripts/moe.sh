#!/bin/bash
# GSPO on a model with experts, with the flags that large runs have.
source "$(dirname "$0")/common.sh"

PERF_ARGS+=(
    --tensor-model-parallel-size 4 --expert-model-parallel-size 8
    --optimizer-cpu-offload --overlap-cpu-optimizer-d2h-h2d --use-precision-aware-optimizer
    --log-probs-chunk-size 1024 --allgather-cp --data-pad-size-multiplier 4096 --train-memory-margin-bytes 1073741824
)
MISC_ARGS+=(
    --no-check-for-nan-in-loss-and-grad --qkv-format thd --model-name "$MODEL" --moe-enable-deepep
    --update-weight-mode delta --update-weight-transfer-mode broadcast --check-weight-update-equal
    --save-retain-interval 100 --async-save
    --train-env-vars '{"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}'
)
SGLANG_ARGS=(--rollout-num-gpus-per-engine 8 --sglang-enable-dp-attention --sglang-dp-size 8)

launch --colocate "${SGLANG_ARGS[@]}" "${ROLLOUT_ARGS[@]}" "${GRPO_ARGS[@]}" --advantage-estimator gspo "$@"
