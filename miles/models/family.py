"""What a file in `families` declares, and the readings of config.json that several of them share."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from miles.models.layers import Attention, Dense, Layer
from miles.models.rope import read_rope, rope_parameters, scaling_problems
from miles.models.spec import ModelSpec

HfConfig = dict[str, Any]  # A config.json, on top of its family's defaults.

_ONLY_VALUE = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "quantization_config": None,
    "rope_interleaved": False,
    "dual_chunk_attention_config": None,
}


@dataclass(frozen=True)
class Family:
    """How the config.json of one `model_type` is read."""

    architecture: str
    sglang_module: str  # The file in sglang.srt.models that serves it.
    defaults: HfConfig  # Those of the transformers config class, for keys that config.json leaves out.
    layer: Callable[[HfConfig, int], Layer]  # The layer with this index.
    config_problems: Callable[[HfConfig], Iterable[str]]  # What a config asks for that `layer` would leave out.
    sizes: tuple[str, ...] = ()  # Keys of its own that must be positive whole numbers.
    engine_problems: Callable[[ModelSpec], Iterable[str]] = lambda _: ()  # Why SGLang cannot serve a model.


def read_attention(config: HfConfig, *, qkv_bias: bool = False, qk_norm: bool = False) -> Attention:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    kv_heads, head_dim = config.get("num_key_value_heads") or heads, config.get("head_dim") or hidden // heads
    return Attention(hidden, heads, kv_heads, head_dim, read_rope(config, head_dim), qkv_bias, qk_norm)


def read_dense(config: HfConfig) -> Dense:
    return Dense(config["hidden_size"], config["intermediate_size"])


def expert_count(config: HfConfig) -> int:
    """transformers takes either spelling."""
    return config["num_experts" if "num_experts" in config else "num_local_experts"]


def unimplemented(config: HfConfig, has_windowed_layers: bool = True) -> Iterator[str]:
    """What `read_attention` and `read_dense` would leave out. Without windowed layers, a window is not in use."""
    fix = "which the trainer does not implement. Use a model without it."
    for key, supported in _ONLY_VALUE.items():
        if config.get(key) not in (None, supported):
            yield f"has {'a ' + key if isinstance(config[key], dict) else f'{key}={config[key]}'}, {fix}"
    window = config.get("use_sliding_window", True) and config.get("sliding_window")
    if has_windowed_layers and window and window < config["max_position_embeddings"]:
        yield f"has a sliding window (sliding_window={window}), {fix}"
    if (share := rope_parameters(config)["partial_rotary_factor"]) not in (None, 1):
        yield f"has partial_rotary_factor={share}, {fix}"
    yield from scaling_problems(config)


def untied_only(model: ModelSpec) -> Iterator[str]:
    if model.tied_embeddings:
        yield "SGLang 0.5.23 ignores tie_word_embeddings in a model with experts. Untie them first."
