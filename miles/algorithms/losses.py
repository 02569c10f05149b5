"""Loss terms. Every argument and result has one entry for each scored token."""

import torch

_MAX_IMPORTANCE = 2.0


def policy_gradient(logprobs: torch.Tensor, advantages: torch.Tensor) -> torch.Tensor:
    """With one update for each batch, the old policy is the present one: the ratio is 1 and is never clipped."""
    return -(logprobs - logprobs.detach()).exp() * advantages


def truncated_importance(
    logprobs: torch.Tensor, engine_logprobs: torch.Tensor, off_policy: torch.Tensor
) -> torch.Tensor:
    """The weight that corrects for sampling from older weights. It is 1 for a token of the present ones."""
    ratio = (logprobs.detach() - engine_logprobs).exp().clamp(max=_MAX_IMPORTANCE)
    return torch.where(off_policy, ratio, 1.0)
