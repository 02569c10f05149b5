MODEL_ARGS=(
    --num-layers 28 --hidden-size 3072 --ffn-hidden-size 8192
    --num-attention-heads 24 --group-query-attention --num-query-groups 8
    --normalization RMSNorm --norm-epsilon 1e-5 --vocab-size 128256
    --position-embedding-type rope --rotary-base 500000
    --swiglu --disable-bias-linear --kv-channels 128
    --use-rope-scaling --rotary-scaling-factor 32.0 --max-position-embeddings 131072
)
