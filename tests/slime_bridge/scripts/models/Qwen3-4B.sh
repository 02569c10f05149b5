MODEL_ARGS=(
    --num-layers 36 --hidden-size 2560 --ffn-hidden-size 9728
    --num-attention-heads 32 --group-query-attention --num-query-groups 8
    --normalization RMSNorm --norm-epsilon 1e-6 --vocab-size 151936
    --position-embedding-type rope --rotary-base "${MODEL_ARGS_ROTARY_BASE:-1000000}"
    --swiglu --disable-bias-linear --kv-channels 128 --qk-layernorm
)
