"""How much better each trajectory did than the others on its prompt."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

_STD_EPS = 1e-6


def grpo_advantages(rewards: Sequence[float]) -> list[float]:
    centered = centered_advantages(rewards)
    std = math.hypot(*centered) / math.sqrt(max(1, len(rewards) - 1))
    return [each / (std + _STD_EPS) for each in centered]


def centered_advantages(rewards: Sequence[float]) -> list[float]:
    """Equal rewards give exactly 0, whatever their mean rounds to, so that they need not be computed."""
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean = math.fsum(rewards) / len(rewards)
    return [reward - mean for reward in rewards]


def leave_one_out_advantages(rewards: Sequence[float]) -> list[float]:
    """Each reward less the mean of the others, which is n / (n - 1) times its distance from the mean of all."""
    return [each * len(rewards) / max(1, len(rewards) - 1) for each in centered_advantages(rewards)]


def plain_rewards(rewards: Sequence[float]) -> list[float]:
    """For algorithms whose baseline is the whole batch, or a critic."""
    return list(rewards)


def overlong_penalty(loss_masks: Iterable[ArrayLike], max_new_tokens: int, soft_tokens: int) -> float:
    """Rises from 0 to 1 over the last `soft_tokens` of the budget. That is for one turn, so the longest one counts."""
    if not soft_tokens:
        return 0.0
    edges = (np.flatnonzero(np.diff(np.array(mask, np.bool_), prepend=False, append=False)) for mask in loss_masks)
    turns = [int(stop - start) for each in edges for start, stop in each.reshape(-1, 2)]
    return min(1.0, max(0.0, 1 - (max_new_tokens - max(turns, default=0)) / soft_tokens))
