# What the launch scripts share. $BASE holds the model $MODEL, its conversion, the data and the output.
set -euo pipefail
HERE=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
source "$HERE/models/$MODEL.sh"

CKPT_ARGS=(
    --hf-checkpoint "$BASE/$MODEL"
    --ref-load "$BASE/${MODEL}_torch_dist"
    --load "$BASE/out/" --save "$BASE/out/" --save-interval 20
)
ROLLOUT_ARGS=(
    --prompt-data "$BASE/train.jsonl" --input-key prompt --label-key label --apply-chat-template --rollout-shuffle
    --rm-type f1
    --num-rollout 3000 --rollout-batch-size 32 --n-samples-per-prompt 8 --global-batch-size 256
    --rollout-max-response-len 8192 --rollout-temperature 1 --balance-data
)
GRPO_ARGS=(
    --advantage-estimator grpo --entropy-coef 0.00 --eps-clip 0.2
    --use-kl-loss --kl-loss-coef 0.00 --kl-loss-type low_var_kl
)
OPTIMIZER_ARGS=(
    --optimizer adam --lr 1e-6 --lr-decay-style constant --weight-decay 0.1 --adam-beta1 0.9 --adam-beta2 0.98
)
PERF_ARGS=(
    --tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 1 --context-parallel-size 1
    --expert-model-parallel-size 1 --expert-tensor-parallel-size 1
    --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
    --use-dynamic-batch-size --max-tokens-per-gpu 9216
)
MISC_ARGS=(
    --actor-num-nodes "${NODES:-1}" --actor-num-gpus-per-node 8
    --attention-dropout 0.0 --hidden-dropout 0.0
    --accumulate-allreduce-grads-in-fp32 --attention-softmax-in-fp32 --attention-backend flash
)

launch() {
    exec ${LAUNCH:-python3 -m slime_bridge train} \
        "${MODEL_ARGS[@]}" "${CKPT_ARGS[@]}" "${OPTIMIZER_ARGS[@]}" "${PERF_ARGS[@]}" "${MISC_ARGS[@]}" "$@"
}
