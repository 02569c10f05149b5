"""Megatron's flags that restate a model's config, and the values that a model gives them."""

from typing import Any

from slime_bridge.flags.flag import KERNEL, Flag, each_of, needless, number, shape

_SIZES = """
    num-layers hidden-size ffn-hidden-size num-attention-heads kv-channels num-query-groups vocab-size mtp-num-layers
    q-lora-rank kv-lora-rank qk-head-dim qk-pos-emb-head-dim v-head-dim original-max-position-embeddings
    linear-num-key-heads linear-num-value-heads linear-key-head-dim linear-value-head-dim linear-conv-kernel-dim
    num-experts moe-ffn-hidden-size moe-shared-expert-intermediate-size moe-router-topk moe-router-num-groups
    moe-router-group-topk
"""
_NUMBERS = """
    norm-epsilon rotary-base rotary-percent rotary-scaling-factor rope-scaling-factor beta-fast beta-slow mscale
    mscale-all-dim glu-linear-offset activation-func-clamp-value moe-router-topk-scaling-factor
"""
_WORDS = """
    normalization position-embedding-type rope-type softmax-type window-size experimental-attention-variant
    moe-router-score-function
"""
_SWITCHES = """
    group-query-attention swiglu quick-geglu use-rotary-position-embeddings no-position-embedding use-rope-scaling
    disable-bias-linear add-qkv-bias qk-layernorm apply-layernorm-1p untie-embeddings-and-output-weights
    multi-latent-attention attention-output-gate use-gated-attention moe-router-pre-softmax
    moe-router-enable-expert-bias moe-shared-expert-gate
"""
# Each takes a list of ones and zeros, or a period. This is what Megatron makes of a period, for the layer `i` from 0.
PATTERNS = {
    "--moe-layer-freq": lambda i, period: i % period == 0,
    "--linear-attention-freq": lambda i, period: (i + 1) % period != 0,
    "--window-attn-skip-freq": lambda i, period: (i + 1) % period != 0,
    "--no-rope-freq": lambda i, period: (i + 1) % period == 0,
}
_KINDS: dict[str, Any] = {_SIZES: int, _NUMBERS: number, _WORDS: str, _SWITCHES: bool}
_NO_BALANCING = "there is no balancing loss"

SHAPE_FLAGS: list[Flag] = [
    *(shape(f"--{name}", kind) for names, kind in _KINDS.items() for name in names.split()),
    *(shape(name, str, many=True) for name in PATTERNS),
    needless("--spec", str, "the layers are built from the model's config. A module of your own is refused", many=True),
    *each_of(needless, {"--seq-length": int, "--max-position-embeddings": int}, "the context is the model's own"),
    *each_of(
        needless,
        {"--make-vocab-size-divisible-by": int, "--padded-vocab-size": int},
        "miles pads the vocabulary as the layout needs",
    ),
    *(needless(name, str, KERNEL) for name in ["--moe-token-dispatcher-type", "--moe-router-dtype"]),
    *(needless(name, bool, KERNEL) for name in ["--moe-grouped-gemm", "--moe-permute-fusion", "--no-rope-fusion"]),
    needless("--moe-aux-loss-coeff", number, _NO_BALANCING, 0.0, only=[0]),
    needless("--moe-router-load-balancing-type", str, _NO_BALANCING, only=["none", "aux_loss", "seq_aux_loss"]),
    needless("--moe-router-bias-update-rate", number, "the router's bias stays as it is", 0.001, only=[0]),
    needless("--moe-token-drop-policy", str, "no token is dropped"),
    needless("--mtp-loss-scaling-factor", number, "MTP layers are not trained"),
]


def flag_values(model: dict[str, Any]) -> dict[str, Any]:
    """By flag, for a result of `miles.model_shape`. A tuple has several values that fit.

    Flags that Megatron would not read for this model are left out. Published scripts have such flags, with any value.
    """
    feed_forward = model["dense"] or model["experts"]
    values = {
        "num-layers": model["layers"],
        "hidden-size": model["hidden_size"],
        "vocab-size": model["vocab_size"],
        "normalization": "RMSNorm",
        "norm-epsilon": model["norm_eps"],
        "apply-layernorm-1p": model["norms_add_one"],
        "untie-embeddings-and-output-weights": not model["tied_embeddings"],
        "disable-bias-linear": not feed_forward["bias"],
        "swiglu": feed_forward["activation"] != "gelu",
        "quick-geglu": feed_forward["activation"] == "quick_gelu",
        "glu-linear-offset": feed_forward["offset"],
        "activation-func-clamp-value": feed_forward["limit"],
    }
    if model["dense"]:
        values["ffn-hidden-size"] = model["dense"]["units"]
    if model["mtp_layers"]:
        values["mtp-num-layers"] = model["mtp_layers"], 0  # A script may leave them out.
    values |= _attention(model) | _positions(model) | _delta_net(model) | _experts(model)
    return {f"--{name}": value for name, value in values.items()}


def _attention(model: dict[str, Any]) -> dict[str, Any]:
    own, latent, window = model["attention"] or {}, model["latent_attention"], model["window"]
    values = {
        "multi-latent-attention": bool(latent),
        "group-query-attention": True,
        "qk-layernorm": bool(latent or own.get("qk_norm")),
        **dict.fromkeys(["attention-output-gate", "use-gated-attention"], own.get("gated")),
        "softmax-type": "learnable" if own.get("sinks") else "vanilla",
        "window-size": window and (f"{window - 1},0", f"{window},0"),  # Scripts count the token itself, or do not.
        "window-attn-skip-freq": model["layers_with_window"],
    }
    if latent:
        return values | {
            "num-attention-heads": latent["heads"],
            "q-lora-rank": latent["query_rank"],
            "kv-lora-rank": latent["latent_rank"],
            "qk-head-dim": latent["plain_dim"],
            "qk-pos-emb-head-dim": model["rope"]["dim"],
            "v-head-dim": latent["value_dim"],
        }
    names = {"num-attention-heads": "heads", "num-query-groups": "kv_heads", "kv-channels": "head_dim"}
    return values | {flag: own.get(name) for flag, name in (names | {"add-qkv-bias": "qkv_bias"}).items()}


def _positions(model: dict[str, Any]) -> dict[str, Any]:
    if not (rope := model["rope"]):
        return {}
    is_yarn, is_scaled = rope["rope_type"] == "yarn", rope["rope_type"] != "default"
    layers = zip(model["layers_with_rope"], model["layers_with_delta_net"], strict=True)
    values = {
        **dict.fromkeys(["use-rotary-position-embeddings", "no-position-embedding"], True),
        "position-embedding-type": ("rope", *["yarn"] * is_yarn, *["mrope"] * model["takes_images"]),
        "rotary-base": rope["rope_theta"],
        "use-rope-scaling": is_scaled,
        **dict.fromkeys(["rotary-scaling-factor", "rope-scaling-factor"], rope["factor"]),
        "no-rope-freq": [not (has_rope or is_delta_net) for has_rope, is_delta_net in layers],
    }
    if model["attention"]:
        values["rotary-percent"] = rope["dim"] / model["attention"]["head_dim"]
    if is_yarn:
        names = "original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"
        values |= {name.replace("_", "-"): rope[name] for name in names} | {"rope-type": "yarn"}
    return values


def _delta_net(model: dict[str, Any]) -> dict[str, Any]:
    if not (net := model["delta_net"]):
        return {"experimental-attention-variant": None}
    return {
        "experimental-attention-variant": "gated_delta_net",
        "linear-attention-freq": model["layers_with_delta_net"],
        "linear-num-key-heads": net["key_heads"],
        "linear-num-value-heads": net["value_heads"],
        "linear-key-head-dim": net["key_dim"],
        "linear-value-head-dim": net["value_dim"],
        "linear-conv-kernel-dim": net["taps"],
    }


def _experts(model: dict[str, Any]) -> dict[str, Any]:
    if not (experts := model["experts"]):
        return {"num-experts": None}
    sigmoid = experts["sigmoid_router"]
    router = sigmoid or {"groups": 1, "chosen_groups": 1, "scale": 1.0}
    return {
        "num-experts": experts["count"],
        "moe-layer-freq": model["layers_with_experts"],
        "moe-ffn-hidden-size": experts["units"],
        "moe-shared-expert-intermediate-size": experts["shared_units"],
        "moe-shared-expert-gate": experts["gates_shared"],
        "moe-router-topk": experts["per_token"],
        "moe-router-score-function": "sigmoid" if sigmoid else "softmax",
        "moe-router-enable-expert-bias": bool(sigmoid),
        "moe-router-num-groups": router["groups"],
        "moe-router-group-topk": router["chosen_groups"],
        "moe-router-topk-scaling-factor": router["scale"],
    } | ({} if sigmoid else {"moe-router-pre-softmax": not experts["normalize"]})
