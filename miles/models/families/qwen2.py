"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from collections.abc import Iterator

from miles.models.families import llama
from miles.models.family import Family, HfConfig, read_attention, read_dense, unimplemented
from miles.models.layers import Layer

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "eos_token_id": None,
    "use_sliding_window": False,
    "sliding_window": 4096,
}


def layer(config: HfConfig, index: int) -> Layer:
    return Layer(read_attention(config, qkv_bias=True), read_dense(config))


def config_problems(config: HfConfig) -> Iterator[str]:
    if not config["use_sliding_window"]:
        return unimplemented(config)
    if kinds := config.get("layer_types"):
        return unimplemented(config, has_windowed_layers="sliding_attention" in kinds)
    return unimplemented(config, has_windowed_layers=config.get("max_window_layers", 28) < config["num_hidden_layers"])


FAMILY = Family("Qwen2ForCausalLM", "qwen2", DEFAULTS, layer, config_problems)
