"""A micro-batch's loss, and what is measured along with it."""

import torch
from torch import Tensor

from miles.algorithms.losses import policy_gradient, truncated_importance
from miles.config.training import AlgorithmConfig
from miles.trainer.inputs import Inputs

SUMS = ("loss", "gap", "tokens", "on_policy_gap", "on_policy_tokens")


def micro_batch_loss(inputs: Inputs, algorithm: AlgorithmConfig, logprobs: Tensor) -> tuple[Tensor, int, Tensor]:
    """The loss, a token count that Megatron expects and does not use, and the sums named in `SUMS`."""
    losses = policy_gradient(logprobs, inputs.advantages)
    if algorithm.off_policy_correction:
        losses = losses * truncated_importance(logprobs, inputs.engine_logprobs, inputs.off_policy)
    loss = (losses * inputs.weights).sum()
    gap, on_policy = (logprobs.detach() - inputs.engine_logprobs).abs(), ~inputs.off_policy
    sums = loss.detach(), gap, torch.ones_like(gap), torch.where(on_policy, gap, 0.0), on_policy
    return loss, 0, torch.stack([values.sum(dtype=torch.float64) for values in sums])


def step_metrics(sums: list[float]) -> dict[str, float]:
    """From the sums over all micro-batches of all ranks. A mean over no tokens is left out."""
    totals = dict(zip(SUMS, sums, strict=True))
    metrics = {"train/loss": totals["loss"]}
    for kind in ("", "on_policy_"):
        if totals[f"{kind}tokens"]:
            metrics[f"train/{kind}logprob_abs_diff"] = totals[f"{kind}gap"] / totals[f"{kind}tokens"]
    return metrics
