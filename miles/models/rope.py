"""A config's rotary embedding, read as transformers reads it."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

_NEEDED_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor",),
}


@dataclasses.dataclass(frozen=True)
class Rope:
    """A rotary embedding of `dim` numbers in each head. The other fields are keys of a config's `rope_parameters`."""

    dim: int
    rope_type: str
    rope_theta: float
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float = 1.0

    @property
    def stretched_length(self) -> int:
        """YaRN is usually added to a config that states the unscaled length. Llama 3 states its scaled one."""
        return int(self.factor * self.original_max_position_embeddings) if self.rope_type == "yarn" else 0


def read_rope(config: Mapping[str, Any], head_dim: int) -> Rope:
    given = rope_parameters(config)
    dim = int(head_dim * (given["partial_rotary_factor"] or 1))
    if given["rope_type"] == "default":
        return Rope(dim, "default", given["rope_theta"])
    if given["rope_type"] == "yarn" and "attention_factor" not in given:
        if given.get("mscale") and given.get("mscale_all_dim"):
            given["attention_factor"] = yarn_gain(given, given["mscale"]) / yarn_gain(given, given["mscale_all_dim"])
        else:
            given["attention_factor"] = yarn_gain(given, 1)
    return Rope(dim, **{field.name: given[field.name] for field in dataclasses.fields(Rope)[1:] if field.name in given})


def yarn_gain(parameters: Mapping[str, Any], strength: float) -> float:
    return 1 + 0.1 * math.log(max(parameters["factor"], 1)) * strength


def for_layer_type(config: Mapping[str, Any], kind: str, local_theta: float) -> dict[str, Any]:
    """The config as one of its `layer_types` sees it, in a family that scales only the layers without a window."""
    if own := (config.get("rope_parameters") or {}).get(kind):  # As transformers 5 saves it.
        return {**config, "rope_scaling": own}
    if kind == "sliding_attention":
        return {**config, "rope_scaling": None, "rope_parameters": None, "rope_theta": local_theta}
    return dict(config)


def scaling_problems(config: Mapping[str, Any]) -> Iterator[str]:
    given = rope_parameters(config)
    if (kind := given["rope_type"]) not in _NEEDED_KEYS:
        yield f"has the RoPE type {kind}. Use a model with one of: {', '.join(_NEEDED_KEYS)}."
    elif missing := [key for key in _NEEDED_KEYS[kind] if key not in given]:
        yield f"has {kind} RoPE scaling without {', '.join(missing)}. Add what is missing."


def rope_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 4 writes `rope_scaling` and `rope_theta`; transformers 5 writes `rope_parameters`."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    defaults = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config["rope_theta"],
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config["max_position_embeddings"],
    }
    outer = {key: config[key] for key in ("original_max_position_embeddings",) if key in config}
    found = defaults | {key: value for key, value in given.items() if value is not None} | outer
    return found | {"rope_type": "default"} if found["rope_type"] == "mrope" else found  # Qwen2.5-VL's word for it.
