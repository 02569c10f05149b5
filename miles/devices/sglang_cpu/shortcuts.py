"""Where SGLang takes the short pass of a dense model, and the linear layer for few tokens."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookType, plugin_hook
from torch import Tensor

from miles.devices.sglang_cpu import dense
from miles.devices.sglang_cpu.linear import MOST_TOKENS, linear

_LAYERS = ("LlamaDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer")


def _is_plain(layer: Any) -> bool:
    """A layer that LoRA wraps has no `quant_method`."""
    is_unquantized = type(getattr(layer, "quant_method", None)).__name__.startswith("Unquantized")
    return is_unquantized and layer.weight.dtype == torch.float32


def _are_few(rows: Tensor, weight: Tensor) -> bool:
    is_simple = rows.dtype == weight.dtype == torch.float32 and rows.ndim == weight.ndim == 2 and weight.is_contiguous()
    return is_simple and 0 < len(rows) <= MOST_TOKENS


def _is_whole_and_dense(model: Any) -> bool:
    first = model.layers[0]
    if type(first).__name__ not in _LAYERS or model.layers_to_capture:
        return False
    if not all(hasattr(layer.self_attn.rotary_emb, "cos_sin_cache") for layer in model.layers):  # One has no RoPE.
        return False
    attention, rope = first.self_attn, first.self_attn.rotary_emb
    projections = attention.qkv_proj, attention.o_proj, first.mlp.gate_up_proj, first.mlp.down_proj
    has_plain_rope = rope.is_neox_style and rope.rotary_dim == attention.head_dim
    is_whole = attention.num_heads == attention.total_num_heads
    return is_whole and has_plain_rope and all(map(_is_plain, projections))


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
    if input_embeds is None and len(input_ids) and _is_whole_and_dense(self):
        # A pass without an image has the same position on each of a multimodal RoPE's axes.
        return dense.forward(self, input_ids, positions[0] if positions.ndim > 1 else positions, forward_batch)
    return original(self, input_ids, positions, forward_batch, input_embeds, **options)


@plugin_hook("sglang.srt.layers.quantization.unquant.UnquantizedLinearMethod.apply", HookType.AROUND)
def linear_layer(original: Callable[..., Tensor], self: Any, layer: Any, x: Tensor, bias: Any = None) -> Tensor:
    if not _are_few(x, layer.weight):
        return original(self, layer, x, bias)
    result = linear(x, layer.weight)
    return result if bias is None else result.add_(bias)


@plugin_hook("sglang.srt.layers.logits_processor.LogitsProcessor._compute_lm_head", HookType.AROUND)
def lm_head(
    original: Callable[..., Tensor], self: Any, hidden: Tensor, head: Any, embedding_bias: Any = None, **options: Any
) -> Tensor:
    if embedding_bias is None and _is_plain(head) and _are_few(hidden, head.weight):
        return linear(hidden, head.weight)
    return original(self, hidden, head, embedding_bias, **options)
