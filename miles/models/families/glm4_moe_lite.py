"""GLM-4.7-Flash: the layers of DeepSeek-V3.

The norms inside its attention take `rms_norm_eps`, as in SGLang. transformers 5.19 fixes theirs at 1e-6.
"""

from collections.abc import Iterator
from dataclasses import replace

from miles.models.families import deepseek_v3
from miles.models.family import HfConfig

DEFAULTS = deepseek_v3.DEFAULTS | {
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "moe_intermediate_size": 1536,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.8,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
}


def config_problems(config: HfConfig) -> Iterator[str]:
    """transformers reads `mlp_layer_types`, and SGLang `first_k_dense_replace`."""
    yield from deepseek_v3.config_problems(config)
    layers = range(config["num_hidden_layers"])
    listed = config.get("mlp_layer_types") or ["sparse" if index else "dense" for index in layers]
    if listed != ["dense" if index < config["first_k_dense_replace"] else "sparse" for index in layers]:
        yield "has other dense layers by mlp_layer_types than by first_k_dense_replace. Make them agree."


FAMILY = replace(
    deepseek_v3.FAMILY,
    architecture="Glm4MoeLiteForCausalLM",
    sglang_module="glm4_moe_lite",
    defaults=DEFAULTS,
    config_problems=config_problems,
    portable=lambda config: {"first_k_dense_replace": DEFAULTS["first_k_dense_replace"]} | config,
)
