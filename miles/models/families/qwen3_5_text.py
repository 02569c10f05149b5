"""The text model of Qwen3.5 and 3.6: gated delta nets, with gated attention in every fourth layer."""

from collections.abc import Iterator

from miles.models.family import FULL, Family, HfConfig, layer_type, read_attention, read_dense, unimplemented
from miles.models.layers import Layer
from miles.models.mixers import DeltaNet, Mixer
from miles.models.rope_forms import with_outer_keys
from miles.models.spec import ModelSpec, Names

_LINEAR = "linear_attention"
DELTA_NET: HfConfig = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
MIXERS = DELTA_NET | {
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
}
DEFAULTS = MIXERS | {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_key_value_heads": 4,
}
SIZES = *DELTA_NET, "full_attention_interval"
NAMES = Names(
    untrained=("mtp.",), saved_again=(("model.language_model.", "model."),), in_engine=((".self_attn.", "."),)
)


def layer(config: HfConfig, index: int) -> Layer:
    return Layer(mixer(config, index), read_dense(config))


def mixer(config: HfConfig, index: int, interleaved: bool = False) -> Mixer:
    """On text, the three axes of its multimodal RoPE have the same position, which makes it the usual one."""
    if layer_type(config, index, config["full_attention_interval"], _LINEAR) == FULL:
        return read_attention(config, qk_norm="each head", gated=True)
    key_heads, value_heads, key_dim, value_dim, taps = (config[key] for key in DELTA_NET)
    return DeltaNet(config["hidden_size"], key_heads, value_heads, key_dim, value_dim, taps, interleaved)


def config_problems(config: HfConfig) -> Iterator[str]:
    yield from unimplemented(config, "partial_rotary_factor", kinds=(FULL, _LINEAR), attn_output_gate=True)
    if (gate := config.get("output_gate_type")) not in (None, "swish", "silu"):
        yield f"has output_gate_type={gate}, which the trainer does not implement. Use a model without it."
    if config["linear_num_value_heads"] % config["linear_num_key_heads"]:
        yield "has a linear_num_key_heads that does not divide its linear_num_value_heads. Repair it."


def engine_problems(model: ModelSpec) -> Iterator[str]:
    attending = [index for index, layer in enumerate(model.layers, 1) if not isinstance(layer.mixer, DeltaNet)]
    period = min(attending, default=1)
    if period == 1 or attending != list(range(period, model.num_layers + 1, period)):
        yield (
            "SGLang 0.5.23 needs delta nets with attention at a regular interval, whatever layer_types says. "
            "Use a model with such layers."
        )


def portable(config: HfConfig, defaults: HfConfig = DEFAULTS) -> HfConfig:
    """SGLang 0.5.23 has its own defaults, and takes the layers' kinds from their interval."""
    kinds = config.get("layer_types") or ()
    interval = {"full_attention_interval": kinds.index(FULL) + 1} if FULL in kinds else {}
    return with_outer_keys(defaults | config) | interval


FAMILY = Family(
    "Qwen3_5ForCausalLM",
    "qwen3_5_text",
    DEFAULTS,
    layer,
    config_problems,
    SIZES,
    engine_problems,
    names=lambda _: NAMES,
    portable=portable,
    norms_add_one=True,
    sglang_class="Qwen3_5ForCausalLM",
)
