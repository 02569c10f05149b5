"""A dense model's forward pass in few operators, over SGLang's own weights, cache and attention.

It does on a CPU what CUDA graphs and fused kernels do on a GPU: much of a decode step is otherwise Python and small
operators.
"""

import math
from typing import Any

import torch
from torch import Tensor

from miles.devices.jit import LANES, Floats, Int, Kernel, Program

_PART = 64  # Rows. Fewer are done before another thread has woken.


def forward(model: Any, input_ids: Tensor, positions: Tensor, batch: Any) -> Tensor:
    """What SGLang's `LlamaModel`, `Qwen2Model` or `Qwen3Model` gives: the last hidden states, after their norm."""
    cos, sin = model.layers[0].self_attn.rotary_emb.cos_sin_cache[positions, None].chunk(2, -1)
    turn = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
    x = model.embed_tokens(input_ids)
    for layer in model.layers:
        x += _attend(layer.self_attn, _normed(layer.input_layernorm, x), *turn, batch)
        gate_and_up = _linear(layer.mlp.gate_up_proj, _normed(layer.post_attention_layernorm, x))
        x += _linear(layer.mlp.down_proj, _gated(gate_and_up))
    return _normed(model.norm, x)


def _attend(attention: Any, x: Tensor, cos: Tensor, sin: Tensor, batch: Any) -> Tensor:
    heads, kv_heads = attention.num_heads, attention.num_kv_heads
    projected = _linear(attention.qkv_proj, x).view(len(x), heads + 2 * kv_heads, -1)
    turning, value = projected.split_with_sizes([heads + kv_heads, kv_heads], 1)
    if "q_norm" in attention._modules:
        for part, norm in (turning[:, :heads], attention.q_norm), (turning[:, heads:], attention.k_norm):
            part.copy_(_normed(norm, part))
    turned = turning.roll(attention.head_dim // 2, -1).mul_(sin).addcmul_(turning, cos)
    query, key = turned.split_with_sizes([heads, kv_heads], 1)
    return _linear(attention.o_proj, attention.attn.forward(query.flatten(1), key, value, batch))


def _linear(layer: Any, x: Tensor) -> Tensor:
    """With its adapter, if it has one."""
    return layer.quant_method.apply(layer, x, layer.bias)


def _normed(norm: Any, x: Tensor) -> Tensor:
    result, size = x.new_empty(x.shape), x.shape[-1]
    assert norm.weight.shape == (size,)
    rows = x.numel() // size
    _norm(-(-rows // _PART), x.contiguous(), norm.weight, result, rows, size=size, eps=norm.variance_epsilon)
    return result


def _gated(gate_and_up: Tensor) -> Tensor:
    rows, size = gate_and_up.shape[0], gate_and_up.shape[1] // 2
    _swiglu(-(-rows // _PART), gate_and_up, result := gate_and_up.new_empty(rows, size), rows, size=size)
    return result


@Kernel
def _norm(program: Program, x: Floats, weight: Floats, result: Floats, rows: Int, *, size: int, eps: float) -> None:
    lanes, start = math.gcd(size, LANES), program.part * _PART
    with program.loop(start, (start + _PART).at_most(rows)) as row:
        own, squares = x + row * size, program.local(lanes)
        squares.store(program.constant(0, lanes))
        with program.loop(0, size, lanes) as k:
            squares.store(squares.load(lanes) + (own + k).load(lanes) * (own + k).load(lanes))
        scale = program.constant(1) / (squares.load(lanes).sum() / size + eps).sqrt()
        with program.loop(0, size, lanes) as k:
            (result + row * size + k).store((own + k).load(lanes) * scale * (weight + k).load(lanes))


@Kernel
def _swiglu(program: Program, gate_and_up: Floats, result: Floats, rows: Int, *, size: int) -> None:
    lanes, start = math.gcd(size, LANES), program.part * _PART
    with program.loop(start, (start + _PART).at_most(rows)) as row, program.loop(0, size, lanes) as k:
        gate, up = ((gate_and_up + (row * 2 + half) * size + k).load(lanes) for half in range(2))
        (result + row * size + k).store(gate / (gate.if_less(-80, 80, gate * -1).exp() + 1) * up)
