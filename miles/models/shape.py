"""A model's sizes and kinds of layer as plain data: what `miles.model_shape` returns."""

from collections.abc import Sequence
from typing import Any, TypeVar

from miles.devices.activation import GELU
from miles.models.families import FAMILIES
from miles.models.feed_forwards import Dense, Experts
from miles.models.folder import read_json
from miles.models.mixers import Attention, DeltaNet, LatentAttention
from miles.models.rope import Rope
from miles.models.spec import ModelSpec

Part = TypeVar("Part")


def plain_shape(model: ModelSpec) -> dict[str, Any]:
    config = read_json(model.folder / "config.json")
    text = config.get("text_config") or config
    mixers, feed_forwards = [each.mixer for each in model.layers], [each.feed_forward for each in model.layers]
    attention, latent, delta_net = (_first(kind, mixers) for kind in (Attention, LatentAttention, DeltaNet))
    dense, experts = _first(Dense, feed_forwards), _first(Experts, feed_forwards)
    ropes = [each.rope for each in sorted(mixers, key=lambda each: bool(each.window)) if each.rope]
    return {
        "model_type": model.family,
        "layers": model.num_layers,
        "mtp_layers": text.get("num_nextn_predict_layers", text.get("mtp_num_hidden_layers")),
        "hidden_size": model.hidden_size,
        "vocab_size": model.vocab_size,
        "context_length": model.context_length,
        "norm_eps": model.norm_eps,
        "norms_add_one": model.norms_add_one,
        "tied_embeddings": model.tied_embeddings,
        "takes_images": bool(FAMILIES[model.family].tower),
        "window": next((each.window for each in mixers if each.window), None),
        "layers_with_window": [bool(each.window) for each in mixers],
        "layers_with_rope": [bool(each.rope) for each in mixers],
        "layers_with_delta_net": [isinstance(each, DeltaNet) for each in mixers],
        "layers_with_experts": [isinstance(each, Experts) for each in feed_forwards],
        "rope": _rope(ropes[0], text) if ropes else None,
        "attention": _fields(attention, "heads", "kv_heads", "head_dim", "qkv_bias", "qk_norm", "gated", "sinks"),
        "latent_attention": _fields(latent, "heads", "query_rank", "latent_rank", "plain_dim", "value_dim"),
        "delta_net": _fields(delta_net, "key_heads", "value_heads", "key_dim", "value_dim", "taps"),
        "dense": _feed_forward(dense) if dense else None,
        "experts": _experts(experts) if experts else None,
    }


def _first(kind: type[Part], parts: Sequence[Any]) -> Part | None:
    return next((each for each in parts if isinstance(each, kind)), None)


def _fields(part: Any, *names: str) -> dict[str, Any] | None:
    return {name: getattr(part, name) for name in names} if part else None


def _rope(rope: Rope, config: dict[str, Any]) -> dict[str, Any]:
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    names = "dim", "rope_type", "rope_theta", "factor", "original_max_position_embeddings", "beta_fast", "beta_slow"
    gains = {"mscale": scaling.get("mscale", 1.0), "mscale_all_dim": scaling.get("mscale_all_dim", 0.0)}
    return {name: getattr(rope, name) for name in names} | gains


def _feed_forward(part: Dense | Experts) -> dict[str, Any]:
    gate = part.activation
    name = "gelu" if gate == GELU else "silu" if gate.slope == 1 else "quick_gelu"
    return {"units": part.units, "bias": part.bias, "activation": name, "offset": gate.offset, "limit": gate.limit}


def _experts(experts: Experts) -> dict[str, Any]:
    return _feed_forward(experts) | {
        "count": experts.count,
        "per_token": experts.per_token,
        "normalize": experts.normalize,
        "shared_units": experts.shared.units if experts.shared else None,
        "gates_shared": experts.gates_shared,
        "sigmoid_router": _fields(experts.sigmoid, "groups", "chosen_groups", "scale"),
    }
