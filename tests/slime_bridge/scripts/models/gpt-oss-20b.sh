MODEL_ARGS=(
    --num-layers 24 --hidden-size 2880 --ffn-hidden-size 2880
    --num-attention-heads 64 --group-query-attention --num-query-groups 8
    --normalization RMSNorm --norm-epsilon 1e-5 --vocab-size 201088
    --position-embedding-type rope --rotary-base 150000
    --untie-embeddings-and-output-weights --kv-channels 64
    --quick-geglu --glu-linear-offset 1.0 --activation-func-clamp-value 7.0
    --softmax-type learnable --window-size 128,0 --window-attn-skip-freq 2
    --no-masked-softmax-fusion --no-bias-dropout-fusion --no-rope-fusion
    --num-experts 32 --moe-router-topk 4 --moe-ffn-hidden-size 2880
    --moe-token-dispatcher-type alltoall --moe-grouped-gemm --moe-permute-fusion
    --moe-router-dtype fp32 --moe-aux-loss-coeff 0
)
