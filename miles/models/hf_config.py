"""Reads a config.json as transformers does, and refuses what the trainer does not implement."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from miles.errors import ConfigError
from miles.models.families import FAMILIES
from miles.models.spec import ModelSpec, Rope

_ROPE_KEYS = {"default": (), "llama3": ("factor", "low_freq_factor", "high_freq_factor"), "yarn": ("factor",)}
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_OPTIONAL_SIZES = (
    "num_key_value_heads",
    "head_dim",
    "moe_intermediate_size",
    "num_local_experts",
    "num_experts_per_tok",
)
_ONLY_VALUE = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "quantization_config": None,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "rope_interleaved": False,
    "dual_chunk_attention_config": None,
}


def parse_config(folder: Path, source: str, config: dict[str, Any], generation: dict[str, Any]) -> ModelSpec:
    """`source` is what the user gave as `model.path`."""
    family = _family(source, config)
    config = FAMILIES[family].defaults | config
    if "num_experts" in config:
        config["num_local_experts"] = config["num_experts"]
    if problems := list(_size_problems(config)) or list(_feature_problems(config)):
        raise ConfigError(*(f"model.path={source}: config.json {problem}" for problem in problems))
    heads, rope, sparse = config["num_attention_heads"], _rope(config), bool(FAMILIES[family].expert)
    return ModelSpec(
        folder=folder,
        family=family,
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        mlp_size=config["moe_intermediate_size" if family == "qwen3_moe" else "intermediate_size"],
        num_layers=config["num_hidden_layers"],
        num_heads=heads,
        num_kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config.get("head_dim") or config["hidden_size"] // heads,
        num_experts=config["num_local_experts"] if sparse else 0,
        experts_per_token=config["num_experts_per_tok"] if sparse else 0,
        normalize_routing=family == "mixtral" or bool(config.get("norm_topk_prob")),
        norm_eps=config["rms_norm_eps"],
        rope=rope,
        context_length=_context_length(config, rope),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        eos_token_ids=tuple(dict.fromkeys(_eos_ids(config) + _eos_ids(generation))),
    )


def _family(source: str, config: dict[str, Any]) -> str:
    family, architectures = str(config.get("model_type")), config.get("architectures")
    if family not in FAMILIES or (architectures and FAMILIES[family].architecture not in architectures):
        raise ConfigError(
            f"model.path={source}: the architecture {architectures or family} is not supported. "
            f"Use a model of one of these: {', '.join(known.architecture for known in FAMILIES.values())}."
        )
    return family


def _size_problems(config: dict[str, Any]) -> Iterator[str]:
    for key in (*_SIZES, "max_position_embeddings", *(key for key in _OPTIONAL_SIZES if config.get(key) is not None)):
        if type(config[key]) is not int or config[key] < 1:
            yield f"has {key}={config[key]!r}. Make it a positive whole number."


def _feature_problems(config: dict[str, Any]) -> Iterator[str]:
    fix = "which the trainer does not implement. Use a model without it."
    for key, supported in _ONLY_VALUE.items():
        if config.get(key) not in (None, supported):
            yield f"has {'a ' + key if isinstance(config[key], dict) else f'{key}={config[key]}'}, {fix}"
    if _uses_sliding_window(config):
        yield f"has a sliding window (sliding_window={config['sliding_window']}), {fix}"
    rope = _rope_parameters(config)
    if rope["partial_rotary_factor"] not in (None, 1):
        yield f"has partial_rotary_factor={rope['partial_rotary_factor']}, {fix}"
    if rope["rope_type"] not in _ROPE_KEYS:
        yield f"has the RoPE type {rope['rope_type']}. Use a model with one of: {', '.join(_ROPE_KEYS)}."
    elif missing := [key for key in _ROPE_KEYS[rope["rope_type"]] if key not in rope]:
        yield f"has {rope['rope_type']} RoPE scaling without {', '.join(missing)}. Add what is missing."


def _uses_sliding_window(config: dict[str, Any]) -> bool:
    window = config.get("sliding_window")
    if not window or not config.get("use_sliding_window", True) or window >= config["max_position_embeddings"]:
        return False
    if config["model_type"] not in ("qwen2", "qwen3"):
        return True
    if config.get("layer_types"):
        return "sliding_attention" in config["layer_types"]
    return config.get("max_window_layers", 28) < config["num_hidden_layers"]


def _rope_parameters(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 writes `rope_scaling` and `rope_theta`; transformers 5 writes `rope_parameters`."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    defaults = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config["rope_theta"],
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config["max_position_embeddings"],
    }
    outer = {key: config[key] for key in ("original_max_position_embeddings",) if key in config}
    return defaults | {key: value for key, value in given.items() if value is not None} | outer


def _rope(config: dict[str, Any]) -> Rope:
    given = _rope_parameters(config)
    if given["rope_type"] == "default":
        return Rope("default", given["rope_theta"])
    if given["rope_type"] == "yarn" and "attention_factor" not in given:
        growth = 0.1 * math.log(max(given["factor"], 1))
        if given.get("mscale") and given.get("mscale_all_dim"):
            given["attention_factor"] = (1 + growth * given["mscale"]) / (1 + growth * given["mscale_all_dim"])
        else:
            given["attention_factor"] = 1 + growth
    return Rope(**{field.name: given[field.name] for field in dataclasses.fields(Rope) if field.name in given})


def _context_length(config: dict[str, Any], rope: Rope) -> int:
    """Llama 3 states its scaled length. YaRN is usually added to a config that states the unscaled one."""
    scaled = int(rope.factor * rope.original_max_position_embeddings) if rope.rope_type == "yarn" else 0
    return max(config["max_position_embeddings"], scaled)


def _eos_ids(config: dict[str, Any]) -> list[int]:
    ids = config.get("eos_token_id")
    return [ids] if isinstance(ids, int) else list(ids or [])
