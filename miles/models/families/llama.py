"""Llama: attention and a dense feed-forward in every layer."""

from collections.abc import Iterator

from miles.models.family import Family, HfConfig, attention_biases, read_attention, read_dense, unimplemented
from miles.models.layers import Layer
from miles.models.spec import ModelSpec

DEFAULTS: HfConfig = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "eos_token_id": 2,
}


def layer(config: HfConfig, index: int) -> Layer:
    attention = read_attention(config, **attention_biases(config))
    return Layer(attention, read_dense(config, bias=bool(config.get("mlp_bias"))))


def config_problems(config: HfConfig) -> Iterator[str]:
    return unimplemented(config, "attention_bias", "mlp_bias")


def engine_problems(model: ModelSpec) -> Iterator[str]:
    if model.layers[0].feed_forward.bias:
        yield "SGLang 0.5.23 leaves out the biases that mlp_bias asks for. Use a model without them."


FAMILY = Family("LlamaForCausalLM", "llama", DEFAULTS, layer, config_problems, engine_problems=engine_problems)
