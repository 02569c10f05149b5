MODEL_ARGS=(
    --num-layers 64 --hidden-size 5120 --ffn-hidden-size 27648
    --num-attention-heads 40 --group-query-attention --num-query-groups 8
    --normalization RMSNorm --norm-epsilon 1e-6 --vocab-size 100278
    --position-embedding-type rope --rotary-base 500000
    --swiglu --disable-bias-linear --untie-embeddings-and-output-weights
    --qk-layernorm --window-size 4095,0 --window-attn-skip-freq 4
)
