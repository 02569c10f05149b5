"""Rotary embeddings at given positions. Megatron's own assume that a row's position is its index."""

import math
from typing import Any

import torch
from torch import Tensor

from miles.models.spec import Rope


def inverse_frequencies(rope: Rope, head_dim: int) -> Tensor:
    """Each scaling slows the low frequencies by `factor`, keeps the high ones, and blends those between."""
    plain = 1.0 / rope.rope_theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    if rope.rope_type == "default":
        return plain
    if rope.rope_type == "llama3":
        turns = rope.original_max_position_embeddings * plain / (2 * math.pi)
        kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    else:
        first, last = _yarn_range(rope, head_dim)
        kept = 1 - (torch.arange(head_dim // 2, dtype=torch.float32) - first) / (last - first or 0.001)
    return torch.lerp(plain / rope.factor, plain, kept.clamp(0, 1))


def _yarn_range(rope: Rope, head_dim: int) -> tuple[float, float]:
    """The dimensions that turn `beta_fast` and `beta_slow` times over the original context."""
    first, last = (
        head_dim / 2 * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns), rope.rope_theta)
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, head_dim - 1)


def rotation(rope: Rope, head_dim: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines [tokens, 1, head_dim] and sines [tokens, 1, head_dim / 2]."""
    angles = positions[:, None, None].float() * inverse_frequencies(rope, head_dim).to(positions.device)
    return angles.cos().repeat(1, 1, 2) * rope.attention_factor, angles.sin() * rope.attention_factor


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is [tokens, heads, head_dim]."""
    return _Rotate.apply(x, cos, sin)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(x, cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(grad, cos, sin, -1), None, None


def _turn(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    result = x * cos
    (first, second), (new_first, new_second) = x.chunk(2, -1), result.chunk(2, -1)
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return result.to(x.dtype)
