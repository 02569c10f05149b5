"""SmolLM3: Llama without RoPE in every fourth layer."""

from collections.abc import Iterator
from dataclasses import replace

from miles.models.families import llama
from miles.models.family import (
    Family,
    HfConfig,
    attention_biases,
    list_problems,
    read_attention,
    read_dense,
    unimplemented,
)
from miles.models.layers import Layer

DEFAULTS = llama.DEFAULTS | {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "no_rope_layer_interval": 4,
    "tie_word_embeddings": True,
    "eos_token_id": 128001,
}


def layer(config: HfConfig, index: int) -> Layer:
    listed = config.get("no_rope_layers")  # In which 1 means that the layer has RoPE.
    has_rope = listed[index] if listed else (index + 1) % config["no_rope_layer_interval"]
    attention = read_attention(config, **attention_biases(config))
    return Layer(attention if has_rope else replace(attention, rope=None), read_dense(config))


def config_problems(config: HfConfig) -> Iterator[str]:
    yield from unimplemented(config, "attention_bias", kinds=("full_attention",), use_sliding_window=False)
    yield from list_problems(config, "no_rope_layers", (0, 1))


# SGLang 0.5.23 has no class for it. An engine takes Llama's, and leaves RoPE out where a layer has none.
FAMILY = Family(
    "SmolLM3ForCausalLM",
    "llama",
    DEFAULTS,
    layer,
    config_problems,
    ("no_rope_layer_interval",),
    sglang_class="LlamaForCausalLM",
)
