"""Seeded sampling from a distribution over the vocabulary."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def draw(weights: Tensor, seeds: list[int], positions: list[int]) -> Tensor:
    """One column of each row, in proportion to `weights`, decided by the row's seed and position.

    An exponential race picks a block of about sqrt(V) columns, and a second one picks a column in it. That takes
    few random numbers and, unlike an inverse CDF, keeps its result when rounding moves the weights slightly.
    """
    rows, columns = weights.shape
    side = math.isqrt(columns - 1) + 1
    blocks = F.pad(weights, (0, side * side - columns)).view(rows, side, side)
    generators = (np.random.Generator(np.random.Philox(key=key)) for key in zip(seeds, positions, strict=True))
    clocks = torch.from_numpy(np.stack([generator.standard_exponential((2, side)) for generator in generators]))
    block = (blocks.sum(-1) / clocks[:, 0]).argmax(-1)
    column = (blocks[torch.arange(rows), block] / clocks[:, 1]).argmax(-1)
    return block * side + column
