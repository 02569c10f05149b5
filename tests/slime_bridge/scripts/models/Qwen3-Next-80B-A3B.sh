MODEL_ARGS=(
    --spec "miles_plugins.models.qwen3_next" "get_qwen3_next_spec"
    --num-layers 48 --hidden-size 2048 --ffn-hidden-size 5120
    --num-attention-heads 16 --group-query-attention --num-query-groups 2
    --normalization RMSNorm --norm-epsilon 1e-6 --vocab-size 151936
    --position-embedding-type rope --rotary-base 10000000
    --swiglu --disable-bias-linear --untie-embeddings-and-output-weights
    --kv-channels 256 --rotary-percent 0.25 --qk-layernorm --apply-layernorm-1p
    --use-gated-attention --attention-output-gate
    --num-experts 512 --moe-router-topk 10 --moe-ffn-hidden-size 512 --moe-shared-expert-intermediate-size 512
    --moe-shared-expert-gate --moe-layer-freq 1 --mtp-num-layers 1
    --moe-token-dispatcher-type alltoall --moe-grouped-gemm --moe-permute-fusion
    --moe-router-dtype fp32 --moe-aux-loss-coeff 0
)
