"""DeepSeek-V3 and R1: latent attention, a few dense layers, and then experts behind a sigmoid router."""

from collections.abc import Iterator
from typing import Any

from miles.models.family import Family, HfConfig, read_dense, unimplemented, untied_only
from miles.models.feed_forwards import Dense, Experts, FeedForward, SigmoidRouter
from miles.models.layers import Layer
from miles.models.mixers import LatentAttention
from miles.models.rope import read_rope, rope_parameters, yarn_gain
from miles.models.spec import ModelSpec, Names

LATENT: HfConfig = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
EXPERTS: HfConfig = {
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
}
DEFAULTS = LATENT | EXPERTS
DEFAULTS |= {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "first_k_dense_replace": 3,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "eos_token_id": 1,
}
_ROUTING: dict[str, Any] = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def layer(config: HfConfig, index: int) -> Layer:
    return Layer(latent_attention(config), feed_forward(config, index))


def latent_attention(config: HfConfig) -> LatentAttention:
    latent_rank, plain_dim, rope_dim, value_dim = (config[key] for key in LATENT)
    scale, scaling = (plain_dim + rope_dim) ** -0.5, rope_parameters(config)
    if scaling["rope_type"] != "default":
        scale *= yarn_gain(scaling, scaling.get("mscale_all_dim", 0)) ** 2
    return LatentAttention(
        hidden_size=config["hidden_size"],
        heads=config["num_attention_heads"],
        query_rank=config["q_lora_rank"],
        latent_rank=latent_rank,
        plain_dim=plain_dim,
        value_dim=value_dim,
        rope=read_rope(config, rope_dim),
        scale=scale,
    )


def feed_forward(config: HfConfig, index: int) -> FeedForward:
    if index < config["first_k_dense_replace"]:
        return read_dense(config)
    hidden, units = config["hidden_size"], config["moe_intermediate_size"]
    return Experts(
        hidden_size=hidden,
        units=units,
        count=config["n_routed_experts"],
        per_token=config["num_experts_per_tok"],
        normalize=bool(config["norm_topk_prob"]),
        sigmoid=SigmoidRouter(config["n_group"], config["topk_group"], config["routed_scaling_factor"]),
        shared=Dense(hidden, units * config["n_shared_experts"], "mlp.shared_experts"),
    )


def config_problems(config: HfConfig, *read: str) -> Iterator[str]:
    yield from unimplemented(config, *read, rope_interleave=True, **_ROUTING)
    each, spare = divmod(config["n_routed_experts"], config["n_group"])
    if spare or each < 2 or not config["num_experts_per_tok"] / each <= config["topk_group"] <= config["n_group"]:
        yield "has an n_group and a topk_group that do not fit its experts. Repair them."


def names(config: HfConfig) -> Names:
    """MTP layers follow the model's own."""
    first, count = config["num_hidden_layers"], config.get("num_nextn_predict_layers") or 1
    return Names(untrained=tuple(f"model.layers.{index}." for index in range(first, first + count)))


def engine_problems(model: ModelSpec) -> Iterator[str]:
    yield from untied_only(model)
    ropes = (part.rope for part in model.parts if isinstance(part, LatentAttention))
    if any(rope.rope_type not in ("default", "yarn") or not rope.truncate for rope in ropes):
        yield "SGLang 0.5.23 takes any RoPE scaling of latent attention for truncated YaRN. Use a model with that."


FAMILY = Family(
    "DeepseekV3ForCausalLM",
    "deepseek_v2",
    DEFAULTS,
    layer,
    config_problems,
    (*LATENT, *EXPERTS),
    engine_problems,
    names,
    portable=lambda config: config | _ROUTING,  # transformers does not need them, and SGLang 0.5.23 does.
)
