"""Mistral: Llama with one sliding window in every layer, or none."""

from miles.models.families import llama
from miles.models.family import Family, HfConfig, read_attention, read_dense, unimplemented
from miles.models.layers import Layer

DEFAULTS = llama.DEFAULTS | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}


def layer(config: HfConfig, index: int) -> Layer:
    return Layer(read_attention(config, window=config["sliding_window"]), read_dense(config))


FAMILY = Family("MistralForCausalLM", "mistral", DEFAULTS | {"sliding_window": 4096}, layer, unimplemented)
