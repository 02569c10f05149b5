"""OLMo 3: norms after each part and across the heads of queries and keys, and a window in three layers of four."""

from collections.abc import Iterator

from miles.models.families import llama
from miles.models.family import (
    FULL,
    Family,
    HfConfig,
    attention_biases,
    layer_type,
    read_attention,
    read_dense,
    unimplemented,
    window_of,
)
from miles.models.layers import Layer, Norms
from miles.models.rope import for_layer_type, rope_parameters

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 50304,
    "sliding_window": 4096,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
    "eos_token_id": 50279,
}
_NORMS = Norms(None, "post_attention_layernorm", None, "post_feedforward_layernorm")


def layer(config: HfConfig, index: int) -> Layer:
    kind = layer_type(config, index, period=4)
    own = for_layer_type(config, kind, rope_parameters(config)["rope_theta"])
    attention = read_attention(own, qk_norm="all heads", window=window_of(config, kind), **attention_biases(config))
    return Layer(attention, read_dense(config), _NORMS)


def config_problems(config: HfConfig) -> Iterator[str]:
    return unimplemented(for_layer_type(config, FULL, config["rope_theta"]), "attention_bias")


FAMILY = Family("Olmo3ForCausalLM", "olmo2", DEFAULTS, layer, config_problems)
