"""OLMo 3: norms after each part and across the heads of queries and keys, and a window in three layers of four."""

from collections.abc import Iterator

from miles.models.families import llama
from miles.models.family import (
    FULL,
    SLIDING,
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
from miles.models.mixers import Attention
from miles.models.rope import for_layer_type, rope_parameters
from miles.models.rope_forms import flattened
from miles.models.spec import ModelSpec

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


def engine_problems(model: ModelSpec) -> Iterator[str]:
    ropes = [layer.mixer.rope for layer in model.layers if layer.mixer.rope]
    if len({rope.rope_theta for rope in ropes}) > 1:
        yield "SGLang 0.5.23 has one rope_theta for all layers of this family. Use a model that has one."
    if any(isinstance(part, Attention) and part.query_size != model.hidden_size for part in model.parts):
        yield "SGLang 0.5.23 ignores head_dim in this family. Use a model whose heads add up to its hidden_size."
    yield from unscaled_windows_only(model)


def portable(config: HfConfig) -> HfConfig:
    """SGLang 0.5.23 has another default base, and cannot read RoPE by layer type as transformers 5 saves it."""
    given = DEFAULTS | config
    full, sliding = (for_layer_type(given, kind, given["rope_theta"]) for kind in (FULL, SLIDING))
    flat, local = flattened(full), flattened(sliding)
    is_expressible = local["rope_theta"] == flat["rope_theta"] and not local["rope_scaling"]
    return flat if is_expressible else config


FAMILY = Family(
    "Olmo3ForCausalLM",
    "olmo2",
    DEFAULTS,
    layer,
    config_problems,
    engine_problems=engine_problems,
    portable=portable,
    sglang_class="Olmo2ForCausalLM",
)
