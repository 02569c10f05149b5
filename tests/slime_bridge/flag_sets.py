"""Full-size command lines, as slime's scripts put them together."""

_QWEN3 = """
    --swiglu --num-attention-heads 32 --group-query-attention --use-rotary-position-embeddings --disable-bias-linear
    --normalization RMSNorm --norm-epsilon 1e-6 --rotary-base 1000000 --vocab-size 151936 --kv-channels 128
    --qk-layernorm --load /nowhere/out --save /nowhere/out --save-interval 20
    --actor-num-nodes 1 --actor-num-gpus-per-node 8 --rollout-shuffle --pipeline-model-parallel-size 1
    --context-parallel-size 1 --expert-tensor-parallel-size 1 --sequence-parallel --recompute-granularity full
    --recompute-method uniform --recompute-num-layers 1 --use-dynamic-batch-size --optimizer adam --weight-decay 0.1
    --adam-beta1 0.9 --adam-beta2 0.98 --attention-dropout 0.0 --hidden-dropout 0.0 --attention-backend flash
    --accumulate-allreduce-grads-in-fp32 --attention-softmax-in-fp32
"""
_4B = """
    --hf-checkpoint Qwen/Qwen3-4B --num-layers 36 --hidden-size 2560 --ffn-hidden-size 9728 --num-query-groups 8
    --ref-load /models/Qwen3-4B_torch_dist
    --expert-model-parallel-size 1 --max-tokens-per-gpu 9216
"""
_RL = """
    --colocate --prompt-data /data/dapo-math-17k.jsonl --input-key prompt --label-key label --apply-chat-template
    --rm-type deepscaler --num-rollout 3000 --rollout-batch-size 32 --n-samples-per-prompt 8 --balance-data
    --rollout-max-response-len 8192 --rollout-temperature 0.8 --global-batch-size 256 --eval-interval 20
    --eval-prompt-data aime /data/aime-2024.jsonl --n-samples-per-eval-prompt 16 --eval-max-response-len 16384
    --eval-top-p 0.7 --advantage-estimator grpo --use-kl-loss --kl-loss-coef 0.00 --kl-loss-type low_var_kl
    --entropy-coef 0.00 --eps-clip 0.2 --eps-clip-high 0.28 --lr 1e-6 --lr-decay-style constant
    --sglang-mem-fraction-static 0.7
"""
FLAG_SETS = {
    "Qwen3-4B": f"{_QWEN3} {_4B} {_RL} --tensor-model-parallel-size 2 --rollout-num-gpus-per-engine 2",
    "Qwen3-30B-A3B": f"""
        {_QWEN3} {_RL} --hf-checkpoint Qwen/Qwen3-30B-A3B --num-layers 48 --hidden-size 2048 --ffn-hidden-size 6144
        --num-query-groups 4 --untie-embeddings-and-output-weights --position-embedding-type rope --rotary-percent 1.0
        --moe-ffn-hidden-size 768 --moe-router-score-function softmax --moe-token-dispatcher-type alltoall
        --moe-router-topk 8 --moe-layer-freq [{",".join("1" * 48)}] --num-experts 128 --moe-grouped-gemm
        --moe-token-drop-policy probs --moe-router-dtype fp32 --moe-permute-fusion --moe-aux-loss-coeff 0
        --tensor-model-parallel-size 4 --expert-model-parallel-size 8 --max-tokens-per-gpu 20480
        --optimizer-cpu-offload --overlap-cpu-optimizer-d2h-h2d --use-precision-aware-optimizer
        --rollout-num-gpus-per-engine 8 --sglang-cuda-graph-bs 1 2 4 8 16 24 32
    """,
    "SFT": f"""
        {_QWEN3} {_4B} --rollout-function-path slime.rollout.sft_rollout.generate_rollout --loss-type sft_loss
        --prompt-data /data/openhermes.parquet --input-key messages --num-epoch 3 --rollout-batch-size 128
        --global-batch-size 128 --calculate-per-token-loss --disable-compute-advantages-and-returns --debug-train-only
        --tensor-model-parallel-size 1 --lr 1e-5 --lr-decay-style cosine --min-lr 1e-6 --lr-warmup-fraction 0.1
    """,
}
