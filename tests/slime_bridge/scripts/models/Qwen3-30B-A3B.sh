layers=()
for _ in {1..48}; do layers+=(1); done
MOE_LAYER_FREQ="[$(IFS=,; echo "${layers[*]}")]"

MODEL_ARGS=(
    --num-layers 48 --hidden-size 2048 --ffn-hidden-size 6144
    --num-attention-heads 32 --group-query-attention --num-query-groups 4
    --normalization RMSNorm --norm-epsilon 1e-6 --vocab-size 151936
    --position-embedding-type rope --rotary-base 1000000
    --swiglu --disable-bias-linear --untie-embeddings-and-output-weights
    --kv-channels 128 --qk-layernorm --rotary-percent 1.0
    --num-experts 128 --moe-router-topk 8 --moe-ffn-hidden-size 768 --moe-layer-freq "$MOE_LAYER_FREQ"
    --moe-router-score-function softmax --moe-token-drop-policy probs
    --moe-token-dispatcher-type alltoall --moe-grouped-gemm --moe-permute-fusion
    --moe-router-dtype fp32 --moe-aux-loss-coeff 0
)
