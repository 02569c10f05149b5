"""Gives a model its tower, from config.json and the image processor's settings."""

from dataclasses import replace
from typing import Any

from miles.errors import ConfigError
from miles.models.families import FAMILIES
from miles.models.folder import read_json
from miles.models.spec import ModelSpec
from miles.models.vision.sizing import Tiled

PREPROCESSOR = "preprocessor_config.json"
_STEPS = ("do_resize", "do_rescale", "do_normalize")


def with_tower(model: ModelSpec, vision: str, most_pixels: int, *, from_shape: bool = False) -> ModelSpec:
    """`vision` and `most_pixels` are `model.vision` and `data.max_image_pixels`.

    A folder without the processor's settings is a text model's. `from_shape` takes their defaults instead.
    """
    config = read_json(model.folder / "config.json")
    read = FAMILIES[model.family].tower if config.get("vision_config") else None
    processor = _processor(model) if read and vision != "none" else None
    if vision == "trained" and not (read and (processor or from_shape)):
        lacking = f"its folder has no {PREPROCESSOR}" if read else f"miles reads none in this {model.family} model"
        raise ConfigError(f"model.vision=trained needs a tower, and {lacking}. Remove it.")
    if not read or vision == "none" or not (processor or from_shape):
        return model
    if vision == "trained" and model.adapter:
        raise ConfigError("model.vision=trained trains whole weights, and LoRA freezes those. Remove one of the two.")
    processor = processor or {}
    try:
        tower = read(config, processor, most_pixels)
    except (KeyError, TypeError, ValueError) as error:
        raise _unusable(f"its vision_config or {PREPROCESSOR} cannot be used ({error})") from None
    if skipped := [step for step in _STEPS if not processor.get(step, True)]:
        raise _unusable(f"{PREPROCESSOR} turns {skipped[0]} off, which miles does not implement")
    if any(2 * sum(tower.sections) != x.mixer.rope.dim for x in model.layers if x.mixer.rope and tower.sections):
        raise _unusable("the mrope_section in config.json does not add up to its rotary frequencies")
    if tower.output_size != model.hidden_size or len(tower.deep_blocks) > model.num_layers:
        raise _unusable("the tower in config.json does not fit the text model")
    if isinstance(tower.sizing, Tiled) and tower.sizing.tile != tower.position_side * tower.patch:
        raise _unusable(f"the tiles in {PREPROCESSOR} are not of the tower's image_size")
    return replace(model, tower=replace(tower, trained=vision == "trained"), max_image_pixels=most_pixels)


def _processor(model: ModelSpec) -> dict[str, Any] | None:
    """transformers 5 saves the settings inside the whole processor's, which it prefers when it loads."""
    whole, own = model.folder / "processor_config.json", model.folder / PREPROCESSOR
    inner = read_json(whole).get("image_processor") if whole.exists() else None
    return inner or (read_json(own) if own.exists() else None)


def _unusable(problem: str) -> ConfigError:
    return ConfigError(f"model.path: {problem}. Repair it, or train on text alone with model.vision=none.")
