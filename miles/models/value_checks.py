"""The values in a config.json that are not of the kind that their keys need."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
)
_COUNTS = "first_k_dense_replace", "num_nextn_predict_layers", "max_window_layers"
_NUMBERS = "rms_norm_eps", "rope_theta", "rope_local_base_freq", "routed_scaling_factor", "swiglu_limit"
_OBJECTS = "text_config", "quantization_config", "rope_scaling", "rope_parameters"
_OPTIONAL_SIZES = "num_key_value_heads", "head_dim", "q_lora_rank", "sliding_window"
# Null means that they follow from the others, or are not used.
_MAY_BE_NULL = *_OPTIONAL_SIZES, *_OBJECTS, "partial_rotary_factor", "num_nextn_predict_layers"


def value_problems(config: Mapping[str, Any], own_sizes: tuple[str, ...] = ()) -> Iterator[str]:
    rules: list[tuple[tuple[str, ...], str, Callable[[Any], bool]]] = [
        ((*_SIZES, *_OPTIONAL_SIZES, *own_sizes), "a positive whole number", lambda x: type(x) is int and x > 0),
        (_COUNTS, "a whole number", lambda x: type(x) is int and x >= 0),
        (_NUMBERS, "a positive number", lambda x: type(x) in (int, float) and x > 0),
        (("partial_rotary_factor",), "a number above 0 and up to 1", lambda x: type(x) in (int, float) and 0 < x <= 1),
        (_OBJECTS, "an object", lambda x: isinstance(x, dict)),
    ]
    for keys, kind, is_right in rules:
        for key in keys:
            if key in config and not (is_right(config[key]) or (config[key] is None and key in _MAY_BE_NULL)):
                yield f"has {key}={config[key]!r}. Make it {kind}."
