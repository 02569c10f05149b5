"""What the towers of Qwen2.5-VL, Qwen3-VL and Qwen3.5 have in common."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from miles.models.vision.sizing import Whole
from miles.models.vision.tower import Tower, TowerNames

Settings = Mapping[str, Any]

_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_BICUBIC = 3
_MERGER = "norm", "linear_fc1", "linear_fc2"
_QWEN3_NAMES = TowerNames(
    patches="model.visual.patch_embed.proj",
    positions="model.visual.pos_embed",
    block="model.visual.blocks.{}.",
    norms=("norm1", "norm2"),
    qkv=("attn.qkv",),
    output="attn.proj",
    ups=("mlp.linear_fc1",),
    down="mlp.linear_fc2",
    merger=tuple(f"model.visual.merger.{name}" for name in _MERGER),
    deep_merger=tuple(f"model.visual.deepstack_merger_list.{{}}.{name}" for name in _MERGER),
)
_COMMON = {"num_heads": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "out_hidden_size": 3584}
_QWEN3 = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}


def qwen3_tower(config: Settings, processor: Settings, most_pixels: int, defaults: Settings) -> Tower:
    """`defaults` has the family's `image_token_id`, `mrope_section` and `deepstack_visual_indexes`."""
    own = {**_QWEN3, **defaults, **(config.get("vision_config") or {})}
    tower = qwen_tower(config, own, processor, most_pixels, _QWEN3_NAMES, "gelu_pytorch_tanh")
    return replace(
        tower,
        position_side=math.isqrt(own.get("num_position_embeddings", 2304)),
        deep_blocks=tuple(own["deepstack_visual_indexes"]) if defaults["deepstack_visual_indexes"] else (),
        interleaved=True,
    )


def qwen_tower(
    config: Settings, own: Settings, processor: Settings, most_pixels: int, names: TowerNames, activation: str
) -> Tower:
    """`own` is the `vision_config`, on top of the family's defaults."""
    own, text = {**_COMMON, **own}, config.get("text_config") or config
    patch, merge, size = own["patch_size"], own["spatial_merge_size"], processor.get("size") or {}
    if own.get("hidden_act", activation) != activation:
        raise ValueError(f"its hidden_act is not {activation}")
    if (processor.get("patch_size", patch), processor.get("merge_size", merge)) != (patch, merge):
        raise ValueError("they differ in the size of a patch")
    most = min(most_pixels, processor.get("max_pixels") or size.get("longest_edge") or 1280 * 28**2)
    least = min(most, processor.get("min_pixels") or size.get("shortest_edge") or 56**2)
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    return Tower(
        names=names,
        sizing=Whole(patch * merge, least, most, processor.get("resample", _BICUBIC)),
        pad_id=config.get("image_token_id", own["image_token_id"]),
        scale=processor.get("rescale_factor", 1 / 255),
        mean=tuple(processor.get("image_mean", _CLIP_MEAN)),
        std=tuple(processor.get("image_std", _CLIP_STD)),
        depth=own["depth"],
        width=own["hidden_size"],
        units=own["intermediate_size"],
        heads=own["num_heads"],
        patch=patch,
        merge=merge,
        output_size=own["out_hidden_size"],
        frames=own["temporal_patch_size"],
        rope_theta=(own.get("rope_parameters") or {}).get("rope_theta", 1e4),
        sections=tuple(rope.get("mrope_section", own["mrope_section"])),
    )
