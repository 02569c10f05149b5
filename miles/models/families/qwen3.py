"""Qwen3: Llama with a norm on each head's queries and keys."""

from miles.models.families import qwen2
from miles.models.family import Family, HfConfig, read_attention, read_dense
from miles.models.layers import Layer


def layer(config: HfConfig, index: int) -> Layer:
    return Layer(read_attention(config, qk_norm=True), read_dense(config))


FAMILY = Family("Qwen3ForCausalLM", "qwen3", qwen2.DEFAULTS | {"head_dim": 128}, layer, qwen2.config_problems)
