"""Rewrites of a config's rotary embedding that keep its meaning, for where SGLang 0.5.23 reads it in its own way."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from miles.models.rope import read_rope, rope_parameters

_KEYS = "rope_scaling", "rope_parameters"
_OUTER = "rope_theta", "partial_rotary_factor"


def with_outer_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """With the base and the turned share of a head at the top too, where SGLang's own config classes look."""
    given = rope_parameters(config)
    return {**config} | {key: given[key] for key in _OUTER if given[key] is not None}


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """As transformers 4 writes it, without `rope_parameters`."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    is_scaled = rope_parameters(config)["rope_type"] != "default"
    scaling = {key: value for key, value in given.items() if key not in _OUTER} if is_scaled else None
    kept = {key: value for key, value in with_outer_keys(config).items() if key != "rope_parameters"}
    return kept | {"rope_scaling": scaling}


def with_yarn_gain(config: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """transformers takes YaRN's gain from `attention_factor`. SGLang multiplies the usual one by `attn_factor`."""

    def gain(parameters: Mapping[str, Any]) -> float:
        return read_rope({**defaults, **config, "rope_scaling": parameters}, 2).attention_factor

    def rewritten(given: dict[str, Any]) -> dict[str, Any]:
        if given.get("rope_type", given.get("type")) != "yarn":
            return given
        kept = {key: value for key, value in given.items() if key != "attn_factor"}
        ratio = gain(given) / gain(given | {"attention_factor": None})
        return kept if math.isclose(ratio, 1, rel_tol=1e-7) else kept | {"attn_factor": ratio}

    return _each(config, rewritten)


def without_image_axes(config: Mapping[str, Any]) -> dict[str, Any]:
    """On text, the three axes of a multimodal RoPE have the same position."""

    def rewritten(given: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in given.items() if not key.startswith("mrope_")}
        return kept | {key: "default" for key in ("type", "rope_type") if kept.get(key) == "mrope"}

    return _each(config, rewritten)


def with_image_axes(config: Mapping[str, Any], sections: Sequence[int], interleaved: bool) -> dict[str, Any]:
    """Stated in full, since SGLang's classes for text models have no defaults for them."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    stated = {key: rope_parameters(config)[key] for key in ("rope_type", "rope_theta")}
    axes = {"mrope_section": list(sections), "mrope_interleaved": interleaved}
    return {key: value for key, value in config.items() if key not in _KEYS} | {_KEYS[1]: given | stated | axes}


def _each(config: Mapping[str, Any], rewrite: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
    return {**config} | {key: rewrite(config[key]) for key in _KEYS if config.get(key)}
