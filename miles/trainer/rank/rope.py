"""Rotary embeddings at given positions. Megatron's own assume that a row's position is its index."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from miles.models.layers import Layer
from miles.models.rope import Rope


def inverse_frequencies(rope: Rope) -> Tensor:
    """Linear scaling slows all by `factor`. The others slow the low ones, keep the high ones, and blend the rest."""
    plain = 1.0 / rope.rope_theta ** (torch.arange(0, rope.dim, 2, dtype=torch.float32) / rope.dim)
    if rope.rope_type == "default":
        return plain
    if rope.rope_type == "linear":
        return plain / rope.factor
    if rope.rope_type == "llama3":
        turns = rope.original_max_position_embeddings * plain / (2 * math.pi)
        kept = (turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)
    else:
        first, last = _yarn_range(rope)
        kept = 1 - (torch.arange(rope.dim // 2, dtype=torch.float32) - first) / (last - first or 0.001)
    return torch.lerp(plain / rope.factor, plain, kept.clamp(0, 1))


def _yarn_range(rope: Rope) -> tuple[float, float]:
    """The dimensions that turn `beta_fast` and `beta_slow` times over the original context."""
    first, last = (
        rope.dim / 2 * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns), rope.rope_theta)
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        first, last = math.floor(first), math.ceil(last)
    return max(first, 0), min(last, rope.dim - 1)


def rotations(
    layers: Iterable[Layer], positions: Tensor, upload: Callable[[Tensor], Tensor], axes: Sequence[int] = ()
) -> dict[Rope, tuple[Tensor, Tensor]]:
    """For each RoPE in the layers: cosines [tokens, 1, dim] and sines [tokens, 1, dim / 2].

    With `axes`, a token has three positions, and each frequency follows the one that they name.
    """
    found = {}
    by_frequency = positions.index_select(1, upload(torch.tensor(axes))) if axes else positions[:, None]
    for rope in dict.fromkeys(layer.mixer.rope for layer in layers if layer.mixer.rope):
        angles = by_frequency[:, None].float() * upload(inverse_frequencies(rope))
        found[rope] = angles.cos().repeat(1, 1, 2) * rope.attention_factor, angles.sin() * rope.attention_factor
    return found
