"""Qwen3: Llama with a norm on each head's queries and keys."""

from collections.abc import Iterator

from miles.models.families import qwen2
from miles.models.family import Family, HfConfig, attention_biases, read_attention, read_dense, unimplemented
from miles.models.layers import Layer

DEFAULTS = qwen2.DEFAULTS | qwen2.FIRST_WINDOWED | {"head_dim": 128}


def layer(config: HfConfig, index: int) -> Layer:
    window = qwen2.window(config, index)
    attention = read_attention(config, qk_norm="each head", window=window, **attention_biases(config))
    return Layer(attention, read_dense(config))


def config_problems(config: HfConfig) -> Iterator[str]:
    return unimplemented(config, "attention_bias")


FAMILY = Family("Qwen3ForCausalLM", "qwen3", DEFAULTS, layer, config_problems)
