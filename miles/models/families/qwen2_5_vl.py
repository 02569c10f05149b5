"""Qwen2.5-VL: Qwen2.5, and a tower that attends in windows. Its published config has the text model at the top."""

from dataclasses import replace

from miles.models.families import qwen2
from miles.models.family import HfConfig
from miles.models.spec import Names
from miles.models.vision.qwen import qwen_tower
from miles.models.vision.tower import Tower, TowerNames

_NAMES = Names(
    untrained=("visual.",),
    saved_again=(("model.language_model.", "model."), ("model.visual.", "visual.")),
    in_memory="model.language_model.",
)
_DEFAULTS = qwen2.FAMILY.defaults | {
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_window_layers": 80,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "eos_token_id": 151645,
}
_VISION: HfConfig = {
    "image_token_id": 151655,
    "mrope_section": [16, 24, 24],
    "depth": 32,
    "hidden_size": 3584,
    "intermediate_size": 3420,
    "patch_size": 14,
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
}
_TOWER = TowerNames(
    patches="visual.patch_embed.proj",
    positions=None,
    block="visual.blocks.{}.",
    norms=("norm1", "norm2"),
    qkv=("attn.qkv",),
    output="attn.proj",
    ups=("mlp.gate_proj", "mlp.up_proj"),
    down="mlp.down_proj",
    merger=("visual.merger.ln_q", "visual.merger.mlp.0", "visual.merger.mlp.2"),
)


def tower(config: HfConfig, processor: HfConfig, most_pixels: int) -> Tower:
    own = _VISION | (config.get("vision_config") or {})
    common = qwen_tower(config, own, processor, most_pixels, _TOWER, "silu")
    window = own["window_size"] // common.sizing.cell
    return replace(common, has_rms_norms=True, window=window, full_blocks=tuple(own["fullatt_block_indexes"]))


FAMILY = replace(
    qwen2.FAMILY,
    architecture="Qwen2_5_VLForConditionalGeneration",
    defaults=_DEFAULTS,
    names=lambda _: _NAMES,
    text_type="qwen2",
    sglang_class=qwen2.FAMILY.architecture,
    tower=tower,
)
