"""Advantages that differ from token to token.

A tensor holds all of a step's scored tokens, one trajectory after another. `lengths` has an entry for each
trajectory, and none is 0.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from miles.algorithms.losses import kl_estimate
from miles.trainer.verbs import Arrays

if TYPE_CHECKING:
    from torch import Tensor

    from miles.algorithms.catalog import Algorithm

_VARIANCE_EPS = 1e-8


def token_advantages(algorithm: Algorithm, scores: Tensor, lengths: Tensor, known: Arrays) -> tuple[Tensor, Tensor]:
    """The advantages, and what a critic should have predicted. `scores` is what the rewards alone gave each token.

    `known` has the log-probabilities `old` and `reference` if there is a KL reward, and `values` if there is a critic.
    """
    config, advantages = algorithm.config, scores.double()
    values = known["values"].double() if "values" in known else advantages.new_zeros(len(scores))
    following = tokens_after(lengths, len(scores))
    if algorithm.discounted:
        advantages = advantages * (following == 0)
    if config.kl_reward_coef:
        kl = kl_estimate(known["old"], known["reference"], config.kl_estimator or "k1")
        advantages = advantages - config.kl_reward_coef * kl
    if algorithm.discounted:
        advantages = generalized_advantages(advantages, values, following, config.gamma, config.gae_lambda)
    return (whitened(advantages) if config.whiten else advantages).float(), (advantages + values).float()


def tokens_after(lengths: Tensor, total: int) -> Tensor:
    """How many tokens of its trajectory follow each one."""
    ends = lengths.cumsum(0).repeat_interleave(lengths, output_size=total)
    return ends - lengths.new_ones(total).cumsum(0)


def generalized_advantages(rewards: Tensor, values: Tensor, following: Tensor, gamma: float, lam: float) -> Tensor:
    """GAE. With values of 0 and `lam` of 1, it is the discounted return."""
    errors = rewards + gamma * values.roll(-1) * (following > 0) - values
    return discounted_sums(errors, following, gamma * lam)


def discounted_sums(terms: Tensor, following: Tensor, discount: float) -> Tensor:
    """From each token to its trajectory's end. Each round doubles the span that is summed, so there are few."""
    span = 1
    while span < len(terms):  # To stop at the longest trajectory, the host would have to wait for the device.
        terms = terms + (discount**span * terms.roll(-span)).where(following >= span, 0.0)
        span *= 2
    return terms


def whitened(advantages: Tensor) -> Tensor:
    centered = advantages - advantages.mean()
    return centered * (centered.square().sum() / max(1, len(centered) - 1) + _VARIANCE_EPS).rsqrt()


def trajectory_means(terms: Tensor, lengths: Tensor) -> Tensor:
    """For each token, the mean over its trajectory."""
    sums = terms.double().cumsum(0)[lengths.cumsum(0) - 1]
    means = sums.diff(prepend=sums.new_zeros(1)) / lengths
    return means.float().repeat_interleave(lengths, output_size=len(terms))
