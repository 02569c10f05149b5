"""Gemma 3 from 4B up: the text model, beside a vision tower that is not used."""

from dataclasses import replace

from miles.models.families import gemma3_text
from miles.models.spec import Names

_BODY, _HEAD, _TOWER = "language_model.model.", "language_model.lm_head.weight", "vision_tower.vision_model."
NAMES = Names(
    _BODY,
    _HEAD,
    untrained=("vision_tower.", "multi_modal_projector."),
    saved_again=(
        ("model.language_model.", _BODY),
        ("lm_head.weight", _HEAD),
        # transformers 5 leaves out `vision_model`, without which SGLang 0.5.23 cannot load the tower.
        *((start, _TOWER) for start in (_TOWER, f"model.{_TOWER}", "vision_tower.", "model.vision_tower.")),
        ("model.", ""),
    ),
    in_memory="model.language_model.",
    engine_divides_embedding=False,
)

FAMILY = replace(
    gemma3_text.FAMILY,
    architecture="Gemma3ForConditionalGeneration",
    names=lambda _: NAMES,
    text_type="gemma3_text",
)
