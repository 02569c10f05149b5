MODEL_ARGS=(
    --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336
    --num-attention-heads 32 --group-query-attention --num-query-groups 8
    --normalization RMSNorm --norm-epsilon 1e-5 --vocab-size 32768
    --position-embedding-type rope --rotary-base 1000000
    --swiglu --disable-bias-linear --untie-embeddings-and-output-weights
)
