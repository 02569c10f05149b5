MODEL_ARGS=(
    --num-layers 26 --hidden-size 1152 --ffn-hidden-size 6912
    --num-attention-heads 4 --group-query-attention --num-query-groups 1
    --normalization RMSNorm --norm-epsilon 1e-6 --vocab-size 262144
    --position-embedding-type rope --rotary-base 1000000
    --disable-bias-linear --kv-channels 256 --qk-layernorm --apply-layernorm-1p
    --window-size 511,0 --window-attn-skip-freq 6
)
