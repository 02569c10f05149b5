"""Qwen3.5 and 3.6 as they are published: the text model, beside a vision tower that is not trained."""

from dataclasses import replace

from miles.models.families import qwen3_5_text

NAMES = replace(
    qwen3_5_text.NAMES,
    body="model.language_model.",
    untrained=("model.visual.", "mtp."),
    saved_again=(),
    in_memory="model.language_model.",
)

FAMILY = replace(
    qwen3_5_text.FAMILY,
    architecture="Qwen3_5ForConditionalGeneration",
    names=lambda _: NAMES,
    has_text_config=True,
)
