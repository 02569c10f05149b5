"""Mixtral: Mistral with experts in every layer."""

from miles.models.families import mistral
from miles.models.family import Family, HfConfig, expert_count, read_attention, unimplemented, untied_only
from miles.models.feed_forwards import Experts
from miles.models.layers import Layer

DEFAULTS = mistral.DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
SIZES = "num_experts", "num_local_experts", "num_experts_per_tok"


def layer(config: HfConfig, index: int) -> Layer:
    experts = Experts(
        hidden_size=config["hidden_size"],
        units=config["intermediate_size"],
        count=expert_count(config),
        per_token=config["num_experts_per_tok"],
        normalize=True,
        name="block_sparse_moe",
        projections=("w1", "w3", "w2"),
    )
    return Layer(read_attention(config, window=config.get("sliding_window")), experts)


FAMILY = Family("MixtralForCausalLM", "mixtral", DEFAULTS, layer, unimplemented, SIZES, untied_only)
