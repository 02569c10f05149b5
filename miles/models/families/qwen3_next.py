"""Qwen3-Next: the mathematics of Qwen3.5 with experts, with its tensors laid out in another way."""

from collections.abc import Iterator
from dataclasses import replace

from miles.models.families import qwen3_5_moe_text, qwen3_5_text, qwen3_moe
from miles.models.family import HfConfig
from miles.models.feed_forwards import Experts
from miles.models.layers import Layer
from miles.models.rope_forms import flattened
from miles.models.spec import ModelSpec

DEFAULTS = qwen3_5_moe_text.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
    "mlp_only_layers": None,
}


def layer(config: HfConfig, index: int) -> Layer:
    feed_forward = qwen3_moe.feed_forward(config, index)
    if isinstance(feed_forward, Experts):
        feed_forward = qwen3_5_moe_text.with_shared(config, feed_forward)
    return Layer(qwen3_5_text.mixer(config, index, interleaved=True), feed_forward)


def config_problems(config: HfConfig) -> Iterator[str]:
    yield from qwen3_5_text.config_problems(config)
    yield from qwen3_moe.dense_layer_problems(config)


def engine_problems(model: ModelSpec) -> Iterator[str]:
    yield from qwen3_5_text.engine_problems(model)
    yield from qwen3_moe.engine_problems(model)


FAMILY = replace(
    qwen3_5_text.FAMILY,
    architecture="Qwen3NextForCausalLM",
    sglang_module="qwen3_next",
    defaults=DEFAULTS,
    layer=layer,
    config_problems=config_problems,
    sizes=(*qwen3_5_moe_text.SIZES, "decoder_sparse_step"),
    engine_problems=engine_problems,
    portable=lambda config: flattened(qwen3_5_text.portable(config, DEFAULTS)),
    sglang_class=None,
)
