MODEL_ARGS=(
    --spec "slime_plugins.models.qwen3_5" "get_qwen3_5_spec"
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 12288
    --num-attention-heads 16 --group-query-attention --num-query-groups 4
    --normalization RMSNorm --norm-epsilon 1e-6 --vocab-size 248320
    --position-embedding-type rope --rotary-base 10000000
    --swiglu --disable-bias-linear --untie-embeddings-and-output-weights
    --kv-channels 256 --rotary-percent 0.25 --qk-layernorm --apply-layernorm-1p
    --use-gated-attention --attention-output-gate
)
