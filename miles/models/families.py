"""One table for each family. It serves both directions between Hugging Face's tensors and Megatron's parameters."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Row:
    """A Hugging Face tensor and the Megatron parameter that holds it.

    Rows that name one parameter are stacked in it, in the table's order. `shape` names sizes of a `ModelSpec`.
    `split` is the dimension that tensor parallelism divides.
    """

    hf: str
    megatron: str
    shape: tuple[str, ...]
    split: int | None = None


@dataclass(frozen=True)
class Family:
    architecture: str
    defaults: dict[str, Any]  # Those of the transformers config class, for keys that config.json leaves out.
    layer: tuple[Row, ...]
    expert: tuple[Row, ...] = ()


EMBEDDING = Row("model.embed_tokens.weight", "embedding.word_embeddings.weight", ("vocab_size", "hidden_size"), 0)
FINAL_NORM = Row("model.norm.weight", "decoder.final_layernorm.weight", ("hidden_size",))
HEAD = Row("lm_head.weight", "output_layer.weight", ("vocab_size", "hidden_size"), 0)

_ATTENTION = (
    Row("input_layernorm.weight", "input_layernorm.weight", ("hidden_size",)),
    Row("self_attn.q_proj.weight", "self_attention.linear_qkv.weight", ("query_size", "hidden_size"), 0),
    Row("self_attn.k_proj.weight", "self_attention.linear_qkv.weight", ("kv_size", "hidden_size"), 0),
    Row("self_attn.v_proj.weight", "self_attention.linear_qkv.weight", ("kv_size", "hidden_size"), 0),
    Row("self_attn.o_proj.weight", "self_attention.linear_proj.weight", ("hidden_size", "query_size"), 1),
    Row("post_attention_layernorm.weight", "pre_mlp_layernorm.weight", ("hidden_size",)),
)
QKV_BIAS = (
    Row("self_attn.q_proj.bias", "self_attention.linear_qkv.bias", ("query_size",), 0),
    Row("self_attn.k_proj.bias", "self_attention.linear_qkv.bias", ("kv_size",), 0),
    Row("self_attn.v_proj.bias", "self_attention.linear_qkv.bias", ("kv_size",), 0),
)
QK_NORM = (
    Row("self_attn.q_norm.weight", "self_attention.q_layernorm.weight", ("head_dim",)),
    Row("self_attn.k_norm.weight", "self_attention.k_layernorm.weight", ("head_dim",)),
)


def _mlp(
    hf: str, first: str, second: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> tuple[Row, ...]:
    return (
        Row(f"{hf}.{gate}.weight", first, ("mlp_size", "hidden_size"), 0),
        Row(f"{hf}.{up}.weight", first, ("mlp_size", "hidden_size"), 0),
        Row(f"{hf}.{down}.weight", second, ("hidden_size", "mlp_size"), 1),
    )


def _router(hf: str) -> Row:
    return Row(f"{hf}.gate.weight", "mlp.router", ("num_experts", "hidden_size"))


_MLP = _mlp("mlp", "mlp.linear_fc1.weight", "mlp.linear_fc2.weight")
_EXPERTS = "mlp.gate_and_up", "mlp.down"  # Each holds all of a rank's experts, one after another.

_LLAMA: dict[str, Any] = {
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
_MISTRAL = _LLAMA | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
_MIXTRAL = _MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2}
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "eos_token_id": None,
    "use_sliding_window": False,
    "sliding_window": 4096,
}
_QWEN_MOE = _QWEN | {
    "hidden_size": 2048,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_local_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
}

FAMILIES = {
    "llama": Family("LlamaForCausalLM", _LLAMA, _ATTENTION + _MLP),
    "mistral": Family("MistralForCausalLM", _MISTRAL | {"sliding_window": 4096}, _ATTENTION + _MLP),
    "qwen2": Family("Qwen2ForCausalLM", _QWEN, _ATTENTION + QKV_BIAS + _MLP),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}, _ATTENTION + QK_NORM + _MLP),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        _QWEN_MOE,
        (*_ATTENTION, *QK_NORM, _router("mlp")),
        _mlp("mlp.experts.{expert}", *_EXPERTS),
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        _MIXTRAL,
        (*_ATTENTION, _router("block_sparse_moe")),
        _mlp("block_sparse_moe.experts.{expert}", *_EXPERTS, gate="w1", up="w3", down="w2"),
    ),
}
