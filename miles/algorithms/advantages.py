"""How much better each trajectory did than the others on its prompt."""

import math
from collections.abc import Sequence

_STD_EPS = 1e-6


def grpo_advantages(rewards: Sequence[float]) -> list[float]:
    """Equal rewards give exactly 0, whatever their mean rounds to, so that the trainer can leave them out."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean = math.fsum(rewards) / len(rewards)
    std = math.hypot(*(reward - mean for reward in rewards)) / math.sqrt(len(rewards) - 1)
    return [(reward - mean) / (std + _STD_EPS) for reward in rewards]
