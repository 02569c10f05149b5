"""Gemma 3's text model: five layers with a window to each without, GELU, and norms on both sides of each part."""

from collections.abc import Iterator

from miles.devices.activation import GELU
from miles.models.family import (
    FULL,
    Family,
    HfConfig,
    attention_biases,
    layer_type,
    read_attention,
    read_dense,
    unimplemented,
    unscaled_windows_only,
    window_of,
)
from miles.models.layers import Layer, Norms
from miles.models.rope import for_layer_type
from miles.models.spec import ModelSpec, Names

DEFAULTS: HfConfig = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
    "eos_token_id": 1,
}
SIZES = "query_pre_attn_scalar", "sliding_window_pattern"
_NORMS = Norms("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")


def layer(config: HfConfig, index: int) -> Layer:
    kind = layer_type(config, index, config["sliding_window_pattern"])
    attention = read_attention(
        for_layer_type(config, kind, config["rope_local_base_freq"]),
        qk_norm="each head",
        window=window_of(config, kind),
        scale=config["query_pre_attn_scalar"] ** -0.5,
        **attention_biases(config),
    )
    return Layer(attention, read_dense(config, activation=GELU), _NORMS)


def config_problems(config: HfConfig) -> Iterator[str]:
    return unimplemented(
        for_layer_type(config, FULL, config["rope_local_base_freq"]),
        "attention_bias",
        "hidden_act",  # It is not read.
        hidden_activation="gelu_pytorch_tanh",
        attn_logit_softcapping=None,
        final_logit_softcapping=None,
        use_bidirectional_attention=False,
    )


def engine_problems(model: ModelSpec) -> Iterator[str]:
    if not model.tied_embeddings:
        yield "SGLang 0.5.23 always ties the LM head of this family to its embedding. Use a model with tied ones."
    yield from unscaled_windows_only(model)


FAMILY = Family(
    "Gemma3ForCausalLM",
    "gemma3_causal",
    DEFAULTS,
    layer,
    config_problems,
    SIZES,
    engine_problems,
    names=lambda _: Names(engine_divides_embedding=False),
    norms_add_one=True,
    scales_embedding=True,
    sglang_class="Gemma3ForCausalLM",
)
