"""Gives a run's models their towers, and checks that its tokenizer and its teacher go with them."""

from dataclasses import replace

from miles.config.schema import Config
from miles.data import Tokenizer
from miles.errors import ConfigError
from miles.models import ModelSpec
from miles.models.vision.reading import with_tower
from miles.plan.teacher import about_the_teacher

_TEXT_ALONE = "or train on text alone with model.vision=none."


def seeing_model(model: ModelSpec, config: Config, tokenizer: Tokenizer) -> ModelSpec:
    model = with_tower(model, config.model.vision, config.data.max_image_pixels)
    if tower := model.tower:
        pad = tower.sizing.pad
        if tokenizer.encode(2 * pad, add_special_tokens=False) != 2 * [tower.pad_id]:
            raise ConfigError(
                f"model.path: the tokenizer does not read {pad} as the image_token_id {tower.pad_id} of config.json. "
                f"Use the model's own tokenizer, {_TEXT_ALONE}"
            )
    return model


def seeing_teacher(teacher: ModelSpec, student: ModelSpec) -> ModelSpec:
    """It scores the student's ids, so it must cut an image into the same tokens."""
    if not (own := student.tower):
        return teacher
    with about_the_teacher():
        teacher = with_tower(teacher, "frozen", student.max_image_pixels)
    if not teacher.tower or replace(teacher.tower.sizing, resample=own.sizing.resample) != own.sizing:
        raise ConfigError(
            "algorithm.teacher does not turn an image into the same tokens as model.path. "
            f"Use a teacher of the same family, {_TEXT_ALONE}"
        )
    return teacher
