"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from miles.models.families import llama
from miles.models.family import FULL, SLIDING, Family, HfConfig, read_attention, read_dense, unimplemented, window_of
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
FIRST_WINDOWED = {"max_window_layers": 28}


def layer(config: HfConfig, index: int) -> Layer:
    return Layer(read_attention(config, qkv_bias=True, window=window(config, index)), read_dense(config))


def window(config: HfConfig, index: int) -> int | None:
    if not config["use_sliding_window"]:
        return None
    if kinds := config.get("layer_types"):
        return window_of(config, kinds[index])
    return window_of(config, FULL if index < config["max_window_layers"] else SLIDING)


FAMILY = Family("Qwen2ForCausalLM", "qwen2", DEFAULTS | FIRST_WINDOWED, layer, unimplemented)
