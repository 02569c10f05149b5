"""A dense model's forward pass for the few tokens of a decode step, over SGLang's own weights, cache and attention.

It does on a CPU what CUDA graphs and fused kernels do on a GPU: a quarter of such a step is otherwise Python and small
operators. Activations are [features, tokens], so that a product streams its weight once and never repacks it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_TOKENS = 256  # With more, SGLang's own pass is as fast.
_VECTOR = 8  # Floats in an AVX2 register.


def columns(rows: Tensor) -> Tensor:
    """Transposed, with zeros added up to a width that the kernels are fast at."""
    count = len(rows)
    padding = -count % (_VECTOR if count <= 3 * _VECTOR else 2 * _VECTOR)
    return (F.pad(rows, (0, 0, 0, padding)) if padding else rows).T


def multiply(weight: Tensor, x: Tensor) -> Tensor:
    """oneDNN is faster than torch's default for the narrowest. It repacks its second operand, so that is `x`."""
    if x.shape[1] <= 3 * _VECTOR and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._linear_pointwise.default(weight, x.T, None, "none", [], "")
    return weight @ x.contiguous()


def forward(model: Any, input_ids: Tensor, positions: Tensor, batch: Any) -> Tensor:
    """What SGLang's `LlamaModel`, `Qwen2Model` or `Qwen3Model` gives: the last hidden states, after their norm."""
    cos, sin = model.layers[0].self_attn.rotary_emb.cos_sin_cache[positions, None].chunk(2, -1)
    turn = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
    x = columns(model.embed_tokens(input_ids)).contiguous()
    for layer in model.layers:
        x += _attend(layer.self_attn, _normed(layer.input_layernorm, x), *turn, batch)
        gate, up = _linear(layer.mlp.gate_up_proj, _normed(layer.post_attention_layernorm, x)).chunk(2)
        x += _linear(layer.mlp.down_proj, F.silu(gate, inplace=True).mul_(up))
    return _normed(model.norm, x).T[: len(input_ids)].contiguous()


def _attend(attention: Any, x: Tensor, cos: Tensor, sin: Tensor, batch: Any) -> Tensor:
    count, heads, kv_heads = len(cos), attention.num_heads, attention.num_kv_heads
    projected = _linear(attention.qkv_proj, x).T[:count].contiguous().view(count, heads + 2 * kv_heads, -1)
    turning, value = projected.split_with_sizes([heads + kv_heads, kv_heads], 1)
    if "q_norm" in attention._modules:
        for part, norm in (turning[:, :heads], attention.q_norm), (turning[:, heads:], attention.k_norm):
            part.copy_(F.rms_norm(part, part.shape[-1:], norm.weight, norm.variance_epsilon))
    turned = turning.roll(attention.head_dim // 2, -1).mul_(sin).addcmul_(turning, cos)
    query, key = turned.split_with_sizes([heads, kv_heads], 1)
    return _linear(attention.o_proj, columns(attention.attn.forward(query.flatten(1), key, value, batch)))


def _linear(layer: Any, x: Tensor) -> Tensor:
    result, bias = multiply(layer.weight, x), layer.bias
    if adapter := vars(layer).get("adapter"):
        adapter.add_to_columns(result, x)
    return result if bias is None else result.add_(bias[:, None])


def _normed(norm: Any, x: Tensor) -> Tensor:
    scale = (x * x).sum(0).div_(len(x)).add_(norm.variance_epsilon).rsqrt_()
    return (x * scale).mul_(norm.weight[:, None])
