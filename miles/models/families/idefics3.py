"""SmolVLM and Idefics3: Llama, and SigLIP on an image's tiles. An image's tokens have plain positions."""

import math
from collections.abc import Iterator
from dataclasses import replace

from miles.models.families import llama
from miles.models.family import HfConfig
from miles.models.spec import Names
from miles.models.vision.sizing import Tiled
from miles.models.vision.tower import Tower, TowerNames

_NAMES = Names(
    "model.text_model.", untrained=("model.vision_model.", "model.connector."), in_memory="model.text_model."
)
_VISION: HfConfig = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}
_TOWER = TowerNames(
    patches="model.vision_model.embeddings.patch_embedding",
    positions="model.vision_model.embeddings.position_embedding",
    block="model.vision_model.encoder.layers.{}.",
    norms=("layer_norm1", "layer_norm2"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    ups=("mlp.fc1",),
    down="mlp.fc2",
    merger=("model.vision_model.post_layernorm", "model.connector.modality_projection.proj"),
)
_LANCZOS = 1


def tower(config: HfConfig, processor: HfConfig, most_pixels: int) -> Tower:
    own, merge = _VISION | (config.get("vision_config") or {}), config.get("scale_factor", 2)
    if own["hidden_act"] != _VISION["hidden_act"]:
        raise ValueError(f"its hidden_act is not {_VISION['hidden_act']}")
    patch, is_cut = own["patch_size"], processor.get("do_image_splitting", True)
    tile = processor.get("max_image_size", {}).get("longest_edge", own["image_size"])
    longest = processor.get("size", {}).get("longest_edge", 4 * tile)
    longest = min(longest, tile * max(1, math.isqrt(most_pixels) // tile)) if is_cut else longest
    return Tower(
        names=_TOWER,
        sizing=Tiled(patch * merge, tile, longest, is_cut, processor.get("resample", _LANCZOS)),
        pad_id=config.get("image_token_id", 128257),
        scale=processor.get("rescale_factor", 1 / 255),
        mean=tuple(processor.get("image_mean", [0.5] * 3)),
        std=tuple(processor.get("image_std", [0.5] * 3)),
        depth=own["num_hidden_layers"],
        width=own["hidden_size"],
        units=own["intermediate_size"],
        heads=own["num_attention_heads"],
        patch=patch,
        merge=merge,
        output_size=(llama.DEFAULTS | config["text_config"])["hidden_size"],
        position_side=own["image_size"] // patch,
        eps=own["layer_norm_eps"],
    )


def config_problems(config: HfConfig) -> Iterator[str]:
    if (kind := config.get("model_type", "llama")) == "idefics3":
        yield "has no text_config. Use the config.json that the model was published with."
    elif kind != "llama":
        yield f"has a text model of the type {kind}. Use a model with llama."
    yield from llama.config_problems(config)


FAMILY = replace(
    llama.FAMILY,
    architecture="Idefics3ForConditionalGeneration",
    config_problems=config_problems,
    names=lambda _: _NAMES,
    text_type="llama",
    sglang_class=llama.FAMILY.architecture,
    tower=tower,
)
