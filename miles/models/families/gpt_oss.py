"""gpt-oss: attention with sinks, a window in every other layer, and experts with biases and a clamped gate."""

from collections.abc import Iterator

from miles.devices.activation import Activation
from miles.models.family import (
    Family,
    HfConfig,
    attention_biases,
    expert_count,
    layer_type,
    read_attention,
    unimplemented,
    untied_only,
    window_of,
)
from miles.models.feed_forwards import Experts
from miles.models.layers import Layer

_SLOPE = 1.702
DEFAULTS: HfConfig = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "attention_bias": True,
    "sliding_window": 128,
    "swiglu_limit": 7.0,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1.5e5,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}
SIZES = "num_experts", "num_local_experts", "num_experts_per_tok"


def layer(config: HfConfig, index: int) -> Layer:
    window = window_of(config, layer_type(config, index, period=2))
    experts = Experts(
        hidden_size=config["hidden_size"],
        units=config["intermediate_size"],
        count=expert_count(config),
        per_token=config["num_experts_per_tok"],
        normalize=True,
        activation=Activation(slope=_SLOPE, offset=1.0, limit=float(config["swiglu_limit"])),
        bias=True,
        router_name="router",
        stored="interleaved",
    )
    return Layer(read_attention(config, window=window, sinks=True, **attention_biases(config)), experts)


def config_problems(config: HfConfig) -> Iterator[str]:
    return unimplemented(config, "attention_bias", swiglu_alpha=_SLOPE)


FAMILY = Family("GptOssForCausalLM", "gpt_oss", DEFAULTS, layer, config_problems, SIZES, untied_only)
