"""What a file in `families` declares, and the readings of config.json that several of them share."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from miles.models.feed_forwards import Dense
from miles.models.layers import Layer
from miles.models.mixers import Attention
from miles.models.rope import read_rope, rope_parameters, scaling_problems
from miles.models.spec import ModelSpec, Names
from miles.models.vision.tower import Tower

HfConfig = dict[str, Any]  # A config.json, on top of its family's defaults.

FULL, SLIDING = "full_attention", "sliding_attention"
_ONLY_VALUE = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_interleaved": False,
    "dual_chunk_attention_config": None,
    "partial_rotary_factor": 1,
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
    names: Callable[[HfConfig], Names] = lambda _: Names()
    # A config.json, rewritten where SGLang or transformers would refuse or misread it.
    portable: Callable[[HfConfig], HfConfig] = lambda config: config
    text_type: str | None = None  # Of a vision model: the `model_type` under which SGLang serves its text model.
    # From config.json, the image processor's settings and the most pixels. Without it, the model gets only text.
    tower: Callable[[HfConfig, HfConfig, int], Tower] | None = None
    norms_add_one: bool = False
    scales_embedding: bool = False  # By the square root of the hidden size.
    sglang_class: str | None = None  # That serves its text model, if that is not `architecture`.


def read_attention(config: HfConfig, **differences: Any) -> Attention:
    """`differences` are fields of `Attention`. A window that no sequence can outgrow is none."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    kv_heads, head_dim = config.get("num_key_value_heads") or heads, config.get("head_dim") or hidden // heads
    rope = read_rope(config, head_dim)
    if (differences.get("window") or 0) >= max(config["max_position_embeddings"], rope.stretched_length):
        del differences["window"]
    return Attention(hidden, heads, kv_heads, head_dim, rope, **differences)


def attention_biases(config: HfConfig) -> dict[str, bool]:
    """In most families, `attention_bias` is for all four projections."""
    return dict.fromkeys(["qkv_bias", "output_bias"], bool(config.get("attention_bias")))


def read_dense(config: HfConfig, **differences: Any) -> Dense:
    return Dense(config["hidden_size"], config["intermediate_size"], **differences)


def expert_count(config: HfConfig) -> int:
    """transformers takes either spelling."""
    return config["num_experts" if "num_experts" in config else "num_local_experts"]


def layer_type(config: HfConfig, index: int, period: int, usual: str = SLIDING) -> str:
    """Unless the config lists them, each `period` layers end with one of full attention."""
    if listed := config.get("layer_types"):
        return listed[index]
    return usual if (index + 1) % period else FULL


def window_of(config: HfConfig, kind: str) -> int | None:
    return config["sliding_window"] if kind == SLIDING else None


def unimplemented(config: HfConfig, *read: str, kinds: tuple[str, ...] = (FULL, SLIDING), **only: Any) -> Iterator[str]:
    """What a family's layers leave out. They `read` some of the usual keys, and take `only` one value of others."""
    fix = "which the trainer does not implement. Use a model without it."
    given = config | {"partial_rotary_factor": rope_parameters(config)["partial_rotary_factor"]}
    for key, supported in (_ONLY_VALUE | only).items():
        if key not in read and given.get(key) not in (None, supported):
            yield f"has {'a ' + key if isinstance(given[key], dict) else f'{key}={given[key]}'}, {fix}"
    yield from list_problems(config, "layer_types", kinds)
    yield from scaling_problems(config)


def list_problems(config: HfConfig, key: str, allowed: tuple[Any, ...]) -> Iterator[str]:
    """Of a key that may list something for each layer."""
    listed, layers = config.get(key), config["num_hidden_layers"]
    if listed and (not isinstance(listed, list) or len(listed) < layers or any(x not in allowed for x in listed)):
        yield f"has an unusable {key}. For each of the {layers} layers, list {' or '.join(map(str, allowed))}."


def untied_only(model: ModelSpec) -> Iterator[str]:
    if model.tied_embeddings:
        yield "SGLang 0.5.23 ignores tie_word_embeddings in this family. Untie them first."


def unscaled_windows_only(model: ModelSpec) -> Iterator[str]:
    mixers = (layer.mixer for layer in model.layers)
    if any(each.window and each.rope and each.rope.rope_type != "default" for each in mixers):
        yield "SGLang 0.5.23 does not scale RoPE in this family's layers with a window. Use a model that does not."
