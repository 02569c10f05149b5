"""Kimi K2: DeepSeek-V3 under another name, which transformers would need the folder's own code for."""

from dataclasses import replace

from miles.models.families import deepseek_v3

FAMILY = replace(
    deepseek_v3.FAMILY, portable=lambda config: deepseek_v3.FAMILY.portable(config) | {"model_type": "deepseek_v3"}
)
