#!/bin/bash
# Supervised fine-tuning.
source "$(dirname "$0")/common.sh"

SFT_ARGS=(
    --rollout-function-path slime.rollout.sft_rollout.generate_rollout --loss-type sft_loss --loss-mask-type qwen3
    --prompt-data "$BASE/train.jsonl" --input-key messages --rollout-shuffle
    --num-epoch 3 --rollout-batch-size 128 --global-batch-size 128
    --calculate-per-token-loss --disable-compute-advantages-and-returns --debug-train-only
)
OPTIMIZER_ARGS+=(--lr 1e-5 --lr-decay-style cosine --lr-decay-iters 1000 --min-lr 1e-6)

launch "${SFT_ARGS[@]}" "$@"
