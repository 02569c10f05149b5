"""The text model of Qwen3.5 and 3.6 with experts, one of which every token shares."""

from dataclasses import replace

from miles.models.families import qwen3_5_text
from miles.models.family import HfConfig
from miles.models.feed_forwards import Dense, Experts
from miles.models.layers import Layer

EXPERTS: HfConfig = {
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
DEFAULTS = qwen3_5_text.MIXERS | EXPERTS
DEFAULTS |= {"vocab_size": 248320, "hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
SIZES = *qwen3_5_text.SIZES, *EXPERTS


def layer(config: HfConfig, index: int) -> Layer:
    hidden, units = config["hidden_size"], config["moe_intermediate_size"]
    experts = Experts(hidden, units, config["num_experts"], config["num_experts_per_tok"], True, stored="stacked")
    return Layer(qwen3_5_text.mixer(config, index), with_shared(config, experts))


def with_shared(config: HfConfig, experts: Experts) -> Experts:
    shared = Dense(config["hidden_size"], config["shared_expert_intermediate_size"], "mlp.shared_expert")
    return replace(experts, shared=shared, gates_shared=True)


def portable(config: HfConfig) -> HfConfig:
    """transformers always normalizes the shares, and SGLang 0.5.23 reads this key."""
    return qwen3_5_text.portable(config, DEFAULTS) | {"norm_topk_prob": True}


FAMILY = replace(
    qwen3_5_text.FAMILY,
    architecture="Qwen3_5MoeForCausalLM",
    defaults=DEFAULTS,
    layer=layer,
    sizes=SIZES,
    portable=portable,
    sglang_class="Qwen3_5MoeForCausalLM",
)
