"""Rotary embeddings at given positions. Megatron's own assume that a row's position is its index."""

import math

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


def rotation(frequencies: Tensor, factor: float, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines [tokens, 1, head_dim] and sines [tokens, 1, head_dim / 2]."""
    angles = positions[:, None, None].float() * frequencies
    return angles.cos().repeat(1, 1, 2) * factor, angles.sin() * factor
