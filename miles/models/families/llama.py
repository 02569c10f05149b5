"""Llama: attention and a dense feed-forward in every layer."""

from miles.models.family import Family, HfConfig, read_attention, read_dense, unimplemented
from miles.models.layers import Layer

DEFAULTS: HfConfig = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "eos_token_id": 2,
}


def layer(config: HfConfig, index: int) -> Layer:
    return Layer(read_attention(config), read_dense(config))


FAMILY = Family("LlamaForCausalLM", "llama", DEFAULTS, layer, unimplemented)
