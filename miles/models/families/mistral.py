"""Mistral: Llama's layers, where the config turns the sliding window off."""

from miles.models.families import llama
from miles.models.family import Family, unimplemented

DEFAULTS = llama.DEFAULTS | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}

FAMILY = Family("MistralForCausalLM", "mistral", DEFAULTS | {"sliding_window": 4096}, llama.layer, unimplemented)
