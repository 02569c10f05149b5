"""Reads a config.json as transformers does, and refuses what the trainer does not implement."""

from collections.abc import Iterator
from pathlib import Path

from miles.errors import ConfigError
from miles.models.families import FAMILIES
from miles.models.family import Family, HfConfig
from miles.models.spec import ModelSpec

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
)
_OPTIONAL_SIZES = ("num_key_value_heads", "head_dim")  # Null means that they follow from the others.


def parse_config(folder: Path, source: str, config: HfConfig, generation: HfConfig) -> ModelSpec:
    """`source` is what the user gave as `model.path`."""
    family = _family(source, config)
    config = family.defaults | config
    if problems := list(_size_problems(config, family.sizes)) or list(family.config_problems(config)):
        raise ConfigError(*(f"model.path={source}: config.json {problem}" for problem in problems))
    layers = tuple(family.layer(config, index) for index in range(config["num_hidden_layers"]))
    return ModelSpec(
        folder=folder,
        family=config["model_type"],
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        layers=layers,
        norm_eps=config["rms_norm_eps"],
        context_length=max(config["max_position_embeddings"], *(each.mixer.rope.stretched_length for each in layers)),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        eos_token_ids=tuple(dict.fromkeys(_eos_ids(config) + _eos_ids(generation))),
    )


def serving_problems(model: ModelSpec) -> list[str]:
    """Why SGLang cannot serve a model that the trainer can run."""
    return [f"model.path: {problem}" for problem in FAMILIES[model.family].engine_problems(model)]


def _family(source: str, config: HfConfig) -> Family:
    name, architectures = str(config.get("model_type")), config.get("architectures")
    if name not in FAMILIES or (architectures and FAMILIES[name].architecture not in architectures):
        raise ConfigError(
            f"model.path={source}: the architecture {architectures or name} is not supported. "
            f"Use a model of one of these: {', '.join(known.architecture for known in FAMILIES.values())}."
        )
    return FAMILIES[name]


def _size_problems(config: HfConfig, own_sizes: tuple[str, ...]) -> Iterator[str]:
    for key in (*_SIZES, *(key for key in _OPTIONAL_SIZES if config.get(key) is not None), *own_sizes):
        if key in config and (type(config[key]) is not int or config[key] < 1):
            yield f"has {key}={config[key]!r}. Make it a positive whole number."


def _eos_ids(config: HfConfig) -> list[int]:
    ids = config.get("eos_token_id")
    return [ids] if isinstance(ids, int) else list(ids or [])
