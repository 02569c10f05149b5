MODEL_ARGS=(
    --num-layers 47 --hidden-size 2048 --ffn-hidden-size 10240 --num-attention-heads 20 --kv-channels 192
    --normalization RMSNorm --norm-epsilon 1e-5 --vocab-size 154880
    --position-embedding-type rope --rotary-base 1000000 --no-rope-fusion
    --swiglu --disable-bias-linear --untie-embeddings-and-output-weights
    --multi-latent-attention --qk-layernorm --q-lora-rank 768 --kv-lora-rank 512
    --qk-head-dim 192 --qk-pos-emb-head-dim 64 --v-head-dim 256
    --add-qkv-bias --no-position-embedding --make-vocab-size-divisible-by 64 --enable-experimental
    --num-experts 64 --moe-router-topk 4 --moe-ffn-hidden-size 1536 --moe-shared-expert-intermediate-size 1536
    --moe-layer-freq "[0]*1+[1]*46" --moe-router-topk-scaling-factor 1.8 --mtp-num-layers 1
    --moe-router-score-function sigmoid --moe-router-pre-softmax --moe-router-enable-expert-bias
    --moe-router-bias-update-rate 0 --moe-router-load-balancing-type seq_aux_loss
    --moe-token-dispatcher-type alltoall --moe-grouped-gemm --moe-permute-fusion
    --moe-router-dtype fp32 --moe-aux-loss-coeff 0
)
