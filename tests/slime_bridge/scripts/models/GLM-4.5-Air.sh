MODEL_ARGS=(
    --num-layers 46 --hidden-size 4096 --ffn-hidden-size 10944
    --num-attention-heads 96 --group-query-attention --num-query-groups 8
    --normalization RMSNorm --norm-epsilon 1e-5 --vocab-size 151552
    --position-embedding-type rope --rotary-base 1000000
    --swiglu --disable-bias-linear --untie-embeddings-and-output-weights
    --kv-channels 128 --add-qkv-bias --no-position-embedding --rotary-percent 0.5
    --num-experts 128 --moe-router-topk 8 --moe-ffn-hidden-size 1408 --moe-shared-expert-intermediate-size 1408
    --moe-layer-freq "[0]*1+[1]*45" --moe-router-topk-scaling-factor 1.0
    --moe-router-score-function sigmoid --moe-router-pre-softmax --moe-router-enable-expert-bias
    --moe-router-bias-update-rate 0 --moe-router-load-balancing-type seq_aux_loss
    --moe-token-dispatcher-type alltoall --moe-grouped-gemm --moe-permute-fusion
    --moe-router-dtype fp32 --moe-aux-loss-coeff 0
)
