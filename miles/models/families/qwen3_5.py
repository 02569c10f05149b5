"""Qwen3.5 and 3.6 as they are published: the text model, and Qwen3-VL's tower without its deep outputs."""

import functools
from dataclasses import replace

from miles.models.families import qwen3_5_text
from miles.models.vision.qwen import qwen3_tower

NAMES = replace(
    qwen3_5_text.NAMES,
    body="model.language_model.",
    untrained=("model.visual.", "mtp."),
    saved_again=(),
    in_memory="model.language_model.",
)
_VISION = {"image_token_id": 248056, "mrope_section": [11, 11, 10], "deepstack_visual_indexes": []}

FAMILY = replace(
    qwen3_5_text.FAMILY,
    architecture="Qwen3_5ForConditionalGeneration",
    names=lambda _: NAMES,
    text_type="qwen3_5_text",
    tower=functools.partial(qwen3_tower, defaults=_VISION),
)
