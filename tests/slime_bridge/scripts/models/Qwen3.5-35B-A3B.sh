MODEL_ARGS=(
    --spec "slime_plugins.models.qwen3_5" "get_qwen3_5_spec"
    --num-layers 40 --hidden-size 2048 --ffn-hidden-size 512
    --num-attention-heads 16 --group-query-attention --num-query-groups 2
    --normalization RMSNorm --norm-epsilon 1e-6 --vocab-size 248320
    --position-embedding-type rope --rotary-base 10000000
    --swiglu --disable-bias-linear --untie-embeddings-and-output-weights
    --kv-channels 256 --rotary-percent 0.25 --qk-layernorm --apply-layernorm-1p
    --use-gated-attention --attention-output-gate
    --num-experts 256 --moe-router-topk 8 --moe-ffn-hidden-size 512 --moe-shared-expert-intermediate-size 512
    --moe-shared-expert-gate --moe-layer-freq "[1]*40" --mtp-num-layers 1
    --moe-token-dispatcher-type alltoall --moe-grouped-gemm --moe-permute-fusion
    --moe-router-dtype fp32 --moe-aux-loss-coeff 0
)
