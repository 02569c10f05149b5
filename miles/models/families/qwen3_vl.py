"""Qwen3-VL: Qwen3, and a tower whose inner outputs are added after the first layers."""

import functools
from dataclasses import replace

from miles.models.families import qwen3
from miles.models.spec import Names
from miles.models.vision.qwen import qwen3_tower

_NAMES = Names("model.language_model.", untrained=("model.visual.",), in_memory="model.language_model.")
_VISION = {"image_token_id": 151655, "mrope_section": [24, 20, 20], "deepstack_visual_indexes": [8, 16, 24]}

FAMILY = replace(
    qwen3.FAMILY,
    architecture="Qwen3VLForConditionalGeneration",
    defaults=qwen3.DEFAULTS | {"max_position_embeddings": 128000, "rope_theta": 5e5},
    names=lambda _: _NAMES,
    text_type="qwen3",
    sglang_class=qwen3.FAMILY.architecture,
    tower=functools.partial(qwen3_tower, defaults=_VISION),
)
