"""Loss terms. Every tensor has one entry for each scored token."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Far outside any clip. An exponential that overflowed would turn a clipped token's zero gradient into NaN.
_MAX_LOG_RATIO = 20.0
_MAX_KL = 10.0


@dataclass(frozen=True)
class Tokens:
    """What the `algorithm.loss` plug-in gets. Only `logprobs` has a gradient."""

    logprobs: Tensor
    old_logprobs: Tensor
    engine_logprobs: Tensor
    advantages: Tensor
    reference_logprobs: Tensor | None
    teacher_logprobs: Tensor | None


def policy_gradient(logprobs: Tensor, advantages: Tensor) -> Tensor:
    """In a step's first update the old policy is the present one: the ratio is 1 and is never clipped."""
    return -(logprobs - logprobs.detach()).exp() * advantages


def policy_ratio(logprobs: Tensor, log_ratio: Tensor) -> Tensor:
    """Has the value `exp(log_ratio)`, be that the token's own or its trajectory's mean, and the token's gradient."""
    return (logprobs - logprobs.detach() + log_ratio.detach().clamp(max=_MAX_LOG_RATIO)).exp()


def clipped_policy_gradient(
    ratio: Tensor, advantages: Tensor, clip: float, clip_high: float, dual_clip: float | None
) -> Tensor:
    losses = torch.maximum(-ratio * advantages, -ratio.clamp(1 - clip, 1 + clip_high) * advantages)
    return torch.where(advantages < 0, torch.minimum(losses, -dual_clip * advantages), losses) if dual_clip else losses


def cispo(logprobs: Tensor, ratio: Tensor, advantages: Tensor, clip: float, clip_high: float) -> Tensor:
    """Clips the weight and not the objective, so that every token keeps a gradient."""
    return -ratio.detach().clamp(1 - clip, 1 + clip_high) * advantages * logprobs


def importance(old_logprobs: Tensor, engine_logprobs: Tensor, bounds: Sequence[float], mask: bool) -> Tensor:
    """The weight that corrects for who sampled a token. Outside `bounds` it is truncated, or with `mask` it is 0."""
    ratio = (old_logprobs - engine_logprobs).exp()
    truncated = ratio.clamp(*bounds)
    return truncated * (truncated == ratio) if mask else truncated


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor, estimator: str) -> Tensor:
    difference = logprobs - reference_logprobs
    if estimator == "k1":
        return difference
    if estimator == "k2":
        return difference.square() / 2
    if estimator == "k3":
        return (-difference).expm1() + difference
    difference = difference.clamp(min=-_MAX_LOG_RATIO)
    return ((-difference).expm1() + difference).clamp(max=_MAX_KL)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return torch.maximum((values - returns).square(), (clipped - returns).square())
