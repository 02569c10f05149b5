MODEL_ARGS=(
    --num-layers 36 --hidden-size 2048 --ffn-hidden-size 11008
    --num-attention-heads 16 --group-query-attention --num-query-groups 4
    --normalization RMSNorm --norm-epsilon 1e-6 --vocab-size 128256
    --position-embedding-type rope --rotary-base 5000000
    --swiglu --disable-bias-linear --no-rope-freq 4
)
