#!/bin/bash
# A launch script as slime's are written. A 135M model learns to use a calculator, on a CPU or one GPU.
#
#   bash examples/slime/run.sh [FLAGS]
#   COMMAND=convert bash examples/slime/run.sh > recipe.yaml
set -euo pipefail

HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
export PYTHONPATH=$HERE${PYTHONPATH:+:$PYTHONPATH}
SAVE=${SAVE:-runs/slime}

MODEL_ARGS=(
    --swiglu
    --num-layers 30
    --hidden-size 576
    --ffn-hidden-size 1536
    --num-attention-heads 9
    --group-query-attention
    --num-query-groups 3
    --use-rotary-position-embeddings
    --disable-bias-linear
    --normalization RMSNorm
    --norm-epsilon 1e-5
    --rotary-base 100000
    --vocab-size 49152
)

CKPT_ARGS=(
    --hf-checkpoint HuggingFaceTB/SmolLM2-135M-Instruct
    --ref-load SmolLM2-135M-Instruct_torch_dist
    --load "$SAVE"
    --save "$SAVE"
    --save-interval 20
)

ROLLOUT_ARGS=(
    --prompt-data "$HERE/train.jsonl"
    --input-key prompt
    --label-key label
    --apply-chat-template
    --rollout-shuffle
    --num-rollout 8
    --rollout-batch-size 2
    --n-samples-per-prompt 8
    --rollout-max-response-len 16
    --rollout-temperature 1
    --global-batch-size 16
    --balance-data
    --dynamic-sampling-filter-path slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std
)

CUSTOM_ARGS=(
    --custom-generate-function-path calculator.generate
    --custom-rm-path calculator.reward
    --custom-config-path "$HERE/calculator.yaml"
    --reward-key score
)

EVAL_ARGS=(
    --eval-interval 20
    --eval-prompt-data sums "$HERE/test.jsonl"
    --n-samples-per-eval-prompt 2
    --eval-reward-key acc
)

GRPO_ARGS=(
    --advantage-estimator grpo
    --entropy-coef 0.00
)

OPTIMIZER_ARGS=(
    --optimizer adam
    --lr 1e-5
    --lr-decay-style constant
    --weight-decay 0.1
    --adam-beta1 0.9
    --adam-beta2 0.98
)

MISC_ARGS=(
    --rollout-num-gpus-per-engine 1
    --use-dynamic-batch-size
    --max-tokens-per-gpu 1024
    --attention-dropout 0.0
    --hidden-dropout 0.0
)

# The one line that changes. It was `python3 train.py`, and may stay behind `ray job submit ... --`.
exec python3 -m slime_bridge "${COMMAND:-train}" \
    --actor-num-nodes 1 \
    --actor-num-gpus-per-node 1 \
    --colocate \
    "${MODEL_ARGS[@]}" \
    "${CKPT_ARGS[@]}" \
    "${ROLLOUT_ARGS[@]}" \
    "${CUSTOM_ARGS[@]}" \
    "${EVAL_ARGS[@]}" \
    "${GRPO_ARGS[@]}" \
    "${OPTIMIZER_ARGS[@]}" \
    "${MISC_ARGS[@]}" \
    "$@"
