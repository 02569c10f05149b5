"""Where SGLang's forward pass takes the narrow one. Anything unusual takes SGLang's own."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookType, plugin_hook
from torch import Tensor

from miles.devices.sglang_cpu import narrow

_LAYERS = ("LlamaDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer")


def _suits(rows: Tensor, layer: Any) -> bool:
    """A layer that LoRA wraps has no `quant_method`."""
    is_plain = type(getattr(layer, "quant_method", None)).__name__.startswith("Unquantized")
    return is_plain and layer.weight.dtype == torch.float32 and 0 < len(rows) <= narrow.MOST_TOKENS


def _is_whole_and_dense(model: Any, rows: Tensor) -> bool:
    first = model.layers[0]
    if type(first).__name__ not in _LAYERS or model.layers_to_capture:
        return False
    if not all(hasattr(layer.self_attn.rotary_emb, "cos_sin_cache") for layer in model.layers):  # One has no RoPE.
        return False
    attention, rope = first.self_attn, first.self_attn.rotary_emb
    projections = attention.qkv_proj, attention.o_proj, first.mlp.gate_up_proj, first.mlp.down_proj
    has_plain_rope = rope.is_neox_style and rope.rotary_dim == attention.head_dim
    is_whole = attention.num_heads == attention.total_num_heads
    return is_whole and has_plain_rope and all(_suits(rows, each) for each in projections)


@plugin_hook("sglang.srt.models.llama.LlamaModel.forward", HookType.AROUND)
@plugin_hook("sglang.srt.models.qwen2.Qwen2Model.forward", HookType.AROUND)
def layers(
    original: Callable[..., Any],
    self: Any,
    input_ids: Tensor,
    positions: Tensor,
    forward_batch: Any,
    input_embeds: Tensor | None = None,
    **options: Any,
) -> Any:
    if input_embeds is None and _is_whole_and_dense(self, input_ids):
        # A pass without an image has the same position on each of a multimodal RoPE's axes.
        return narrow.forward(self, input_ids, positions[0] if positions.ndim > 1 else positions, forward_batch)
    return original(self, input_ids, positions, forward_batch, input_embeds, **options)


@plugin_hook("sglang.srt.layers.logits_processor.LogitsProcessor._compute_lm_head", HookType.AROUND)
def lm_head(
    original: Callable[..., Tensor], self: Any, hidden: Tensor, head: Any, embedding_bias: Any = None, **options: Any
) -> Tensor:
    if embedding_bias is None and _suits(hidden, head):
        return narrow.multiply(head.weight, narrow.columns(hidden)).T[: len(hidden)].contiguous()
    return original(self, hidden, head, embedding_bias, **options)
