"""Qwen3-MoE: Qwen3 with experts in every `decoder_sparse_step`-th layer that is not one of `mlp_only_layers`."""

from collections.abc import Iterator

from miles.models.families import qwen2
from miles.models.family import (
    Family,
    HfConfig,
    attention_biases,
    expert_count,
    read_attention,
    read_dense,
    unimplemented,
    untied_only,
)
from miles.models.feed_forwards import Dense, Experts, FeedForward
from miles.models.layers import Layer
from miles.models.spec import ModelSpec

DEFAULTS = qwen2.DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}
SIZES = "moe_intermediate_size", "num_experts", "num_local_experts", "num_experts_per_tok", "decoder_sparse_step"


def layer(config: HfConfig, index: int) -> Layer:
    window = config["sliding_window"] if config["use_sliding_window"] else None
    attention = read_attention(config, qk_norm="each head", window=window, **attention_biases(config))
    return Layer(attention, feed_forward(config, index))


def feed_forward(config: HfConfig, index: int) -> FeedForward:
    if index in (config["mlp_only_layers"] or ()) or (index + 1) % config["decoder_sparse_step"]:
        return read_dense(config)
    return Experts(
        hidden_size=config["hidden_size"],
        units=config["moe_intermediate_size"],
        count=expert_count(config),
        per_token=config["num_experts_per_tok"],
        normalize=bool(config["norm_topk_prob"]),
    )


def config_problems(config: HfConfig) -> Iterator[str]:
    yield from unimplemented(config, "attention_bias")
    yield from dense_layer_problems(config)


def dense_layer_problems(config: HfConfig) -> Iterator[str]:
    if not isinstance(config["mlp_only_layers"], list | None):
        yield f"has mlp_only_layers={config['mlp_only_layers']!r}. Make it a list of layers."


def engine_problems(model: ModelSpec) -> Iterator[str]:
    yield from untied_only(model)
    if any(isinstance(part, Dense) for part in model.parts):
        yield (
            "SGLang 0.5.23 gives every layer of this family experts, whatever mlp_only_layers and decoder_sparse_step "
            "say. Use a model without dense layers."
        )


FAMILY = Family("Qwen3MoeForCausalLM", "qwen3_moe", DEFAULTS, layer, config_problems, SIZES, engine_problems)
