"""GLM-4.5, 4.6 and 4.7: attention with RoPE on half of each head, and DeepSeek-V3's feed-forwards."""

from collections.abc import Iterator
from dataclasses import replace

from miles.models.families import deepseek_v3
from miles.models.family import HfConfig, read_attention
from miles.models.layers import Layer

DEFAULTS: HfConfig = {
    "vocab_size": 151552,
    "hidden_size": 4096,
    "intermediate_size": 10944,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "num_key_value_heads": 8,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": True,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.5,
}


def layer(config: HfConfig, index: int) -> Layer:
    qk_norm = "each head" if config.get("use_qk_norm") else None
    attention = read_attention(config, qkv_bias=bool(config.get("attention_bias")), qk_norm=qk_norm)
    return Layer(attention, deepseek_v3.feed_forward(config, index))


def config_problems(config: HfConfig) -> Iterator[str]:
    return deepseek_v3.config_problems(config, "attention_bias", "partial_rotary_factor")


FAMILY = replace(
    deepseek_v3.FAMILY,
    architecture="Glm4MoeForCausalLM",
    sglang_module="glm4_moe",
    defaults=DEFAULTS,
    layer=layer,
    config_problems=config_problems,
    sizes=tuple(deepseek_v3.EXPERTS),
    portable=lambda config: config,
)
