"""Gemma 3 from 4B up: the text model, beside a vision tower that is not trained."""

from dataclasses import replace

from miles.models.families import gemma3_text
from miles.models.spec import Names

NAMES = Names("language_model.model.", "language_model.lm_head.weight", ("vision_tower.", "multi_modal_projector."))

FAMILY = replace(
    gemma3_text.FAMILY,
    architecture="Gemma3ForConditionalGeneration",
    sglang_module="gemma3_mm",
    names=lambda _: NAMES,
    has_text_config=True,
)
