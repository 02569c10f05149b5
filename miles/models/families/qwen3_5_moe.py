"""Qwen3.5 and 3.6 with experts, as they are published: the text model and a vision tower."""

from dataclasses import replace

from miles.models.families import qwen3_5, qwen3_5_moe_text

FAMILY = replace(
    qwen3_5_moe_text.FAMILY,
    architecture="Qwen3_5MoeForConditionalGeneration",
    names=qwen3_5.FAMILY.names,
    text_type="qwen3_5_moe_text",
    tower=qwen3_5.FAMILY.tower,
)
