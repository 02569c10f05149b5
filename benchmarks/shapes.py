"""Published models' config.json, for plans and benchmarks that need their shapes and not their weights."""

_QWEN3 = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151936,
    "head_dim": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "eos_token_id": 151645,
}
_UNTIED = {"tie_word_embeddings": False}
_EXPERTS = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}


def _qwen3(hidden, mlp, layers, heads):
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads}
    return _QWEN3 | sizes


CONFIGS = {
    "Qwen3-0.6B": _qwen3(1024, 3072, 28, 16),
    "Qwen3-4B": _qwen3(2560, 9728, 36, 32),
    "Qwen3-8B": _qwen3(4096, 12288, 36, 32) | _UNTIED,
    "Qwen3-32B": _qwen3(5120, 25600, 64, 64) | _UNTIED,
    "Qwen3-30B-A3B": _qwen3(2048, 6144, 48, 32) | _UNTIED | _EXPERTS,
}
