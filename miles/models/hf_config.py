"""Reads a config.json as transformers does, and refuses what the trainer does not implement."""

import math
from collections.abc import Iterable
from pathlib import Path

from miles.errors import ConfigError
from miles.models.families import FAMILIES
from miles.models.family import Family, HfConfig
from miles.models.feed_forwards import Experts
from miles.models.quantization import Quantization, read_quantization
from miles.models.rope_forms import with_image_axes, with_yarn_gain, without_image_axes
from miles.models.spec import ModelSpec
from miles.models.value_checks import value_problems
from miles.models.vision.tower import Tower


def parse_config(folder: Path, source: str, config: HfConfig, generation: HfConfig) -> ModelSpec:
    """`source` is what the user gave as `model.path`."""

    def refuse(problems: Iterable[str]) -> None:
        if found := [f"model.path={source}: config.json {problem}" for problem in problems]:
            raise ConfigError(*found)

    family = _family(source, config)
    refuse(value_problems(config))
    outer, config = config, family.defaults | _text_config(family, config)
    refuse(value_problems(config, family.sizes))
    refuse(family.config_problems(config))
    layers = tuple(family.layer(config, index) for index in range(config["num_hidden_layers"]))
    experts = {each.feed_forward for each in layers if isinstance(each.feed_forward, Experts)}
    refuse("has a num_experts_per_tok above its number of experts. Lower it." for x in experts if x.per_token > x.count)
    stretched = (each.mixer.rope.stretched_length for each in layers if each.mixer.rope)
    return ModelSpec(
        folder=folder,
        family=outer["model_type"],
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        layers=layers,
        norm_eps=config["rms_norm_eps"],
        context_length=max([config["max_position_embeddings"], *stretched]),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        eos_token_ids=tuple(dict.fromkeys(_eos_ids(config) + _eos_ids(outer) + _eos_ids(generation))),
        names=family.names(config),
        quantization=_quantization(source, outer),
        norms_add_one=family.norms_add_one,
        embedding_scale=math.sqrt(config["hidden_size"]) if family.scales_embedding else 1.0,
    )


def portable_config(config: HfConfig, dtype: str) -> HfConfig:
    """For unquantized weights of this type, in a folder that has none of the model's own code."""
    kept = {key: value for key, value in config.items() if key not in ("quantization_config", "auto_map")}
    types = {"dtype": dtype, "torch_dtype": dtype}  # transformers 5 reads the first, and transformers 4 the second.
    family = FAMILIES[config["model_type"]]

    def rewritten(text: HfConfig) -> HfConfig:
        return with_yarn_gain(family.portable(text | types), family.defaults)

    if family.text_type and "text_config" in kept:
        return kept | types | {"text_config": rewritten(kept["text_config"] or {})}
    return rewritten(kept)


def text_only_config(config: HfConfig, tower: Tower | None = None) -> HfConfig:
    """What an engine gets of a portable config: the text model, with the class of SGLang's that serves it."""
    family, text = FAMILIES[config["model_type"]], config
    if family.text_type:
        text = family.defaults | _text_config(family, config) | {"model_type": family.text_type}
        text = {key: value for key, value in text.items() if key not in ("quantization_config", "vision_config")}
    text = without_image_axes(text)
    if tower and tower.sections:
        text = with_image_axes(text, tower.sections, tower.interleaved)
    return text | {"architectures": [family.sglang_class or family.architecture]}


def serving_problems(model: ModelSpec) -> list[str]:
    """Why SGLang cannot serve a model that the trainer can run."""
    problems = list(FAMILIES[model.family].engine_problems(model))
    if any(layer.mixer.window == 1 for layer in model.layers):
        problems.append("SGLang 0.5.23 takes a sliding_window of 1 for none. Use a model with a wider one.")
    return [f"model.path: {problem}" for problem in problems]


def _family(source: str, config: HfConfig) -> Family:
    name, architectures = str(config.get("model_type")), config.get("architectures")
    if name not in FAMILIES or (architectures and FAMILIES[name].architecture not in architectures):
        raise ConfigError(
            f"model.path={source}: the model_type {name} is not supported"
            f"{f' as {architectures}' if name in FAMILIES else ''}. The families are {', '.join(FAMILIES)}. "
            'To add one, see "Adding a family" in docs/contributing.md.'
        )
    return FAMILIES[name]


def _text_config(family: Family, config: HfConfig) -> HfConfig:
    if not (family.text_type and "text_config" in config):
        return config
    outer = {key: config[key] for key in ("tie_word_embeddings",) if key in config}
    return (config.get("text_config") or {}) | outer


def _quantization(source: str, config: HfConfig) -> Quantization | None:
    if not (declared := config.get("quantization_config")):
        return None
    if not (quantization := read_quantization(declared)):
        raise ConfigError(
            f"model.path={source}: config.json has a quantization_config that miles does not read, "
            f"of the method {declared.get('quant_method')}. "
            "Use the model's unquantized weights, or those in FP8 or MXFP4."
        )
    return quantization


def _eos_ids(config: HfConfig) -> list[int]:
    ids = config.get("eos_token_id")
    return [ids] if isinstance(ids, int) else list(ids or [])
