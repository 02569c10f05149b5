"""The objectives, and the terms that make a whole loss of one. Every tensor has one entry for each scored token.

An objective gets tensors by name: `logprobs` and `ratio`, which carry the gradient, `old`, the arrays of a `Datum`,
such as `advantages`, and whatever the step has found, such as `reference`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from miles.config.training import AlgorithmConfig
from miles.trainer.verbs import Arrays

if TYPE_CHECKING:
    from torch import Tensor

Objective = Callable[[Arrays, AlgorithmConfig], "Tensor"]

# Far outside any clip. An exponential that overflowed would turn a clipped token's zero gradient into NaN.
_MAX_LOG_RATIO = 20.0
_MAX_KL = 10.0


def clipped(tokens: Arrays, config: AlgorithmConfig) -> Tensor:
    """PPO's surrogate."""
    ratio, advantages, dual = tokens["ratio"], tokens["advantages"], config.dual_clip
    losses = (-ratio * advantages).maximum(-clip_ratio(ratio, config) * advantages)
    return losses.minimum(-dual * advantages).where(advantages < 0, losses) if dual else losses


def cispo(tokens: Arrays, config: AlgorithmConfig) -> Tensor:
    """Clips the weight and not the objective, so that every token keeps a gradient."""
    return -clip_ratio(tokens["ratio"].detach(), config) * tokens["advantages"] * tokens["logprobs"]


def likelihood(tokens: Arrays, config: AlgorithmConfig) -> Tensor:
    return -tokens["logprobs"]


def clip_ratio(ratio: Tensor, config: AlgorithmConfig) -> Tensor:
    return ratio.clamp(1 - config.clip, 1 + (config.clip_high or config.clip))


def policy_ratio(logprobs: Tensor, log_ratio: Tensor) -> Tensor:
    """Has the value `exp(log_ratio)`, be that the token's own or its trajectory's mean, and the token's gradient."""
    return (logprobs - logprobs.detach() + log_ratio.detach().clamp(max=_MAX_LOG_RATIO)).exp()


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
    nearby = old_values + (values - old_values).clamp(-clip, clip)
    return (values - returns).square().maximum((nearby - returns).square())


class PolicyLoss:
    """The sum of `weights * (importance * objective - entropy_coef * entropy + kl_loss_coef * KL)`, and its metrics."""

    weighted: Collection[str] = ("loss", "objective")

    def __init__(self, objective: Objective, config: AlgorithmConfig, is_sampled: bool) -> None:
        self._objective, self._config, self._is_sampled = objective, config, is_sampled
        self.baseline = "engine" if config.off_policy_correction == "clip" else "old"  # Of the ratio.
        self.needs_entropy = bool(config.entropy_coef)
        ratio_moves = is_sampled and (config.minibatches > 1 or self.baseline == "engine")
        means = {
            "logprob_abs_diff": is_sampled,
            "entropy": is_sampled or self.needs_entropy,
            "kl": config.kl_loss_coef or config.kl_reward_coef,
            "teacher_kl": config.teacher,
            "clip_fraction": ratio_moves,
            "update_kl": ratio_moves,
        }
        self._means = [name for name, applies in means.items() if applies]
        self.sums: Sequence[str] = ["loss", "objective", "tokens", "on_policy_gap", "on_policy_tokens", *self._means]

    def __call__(self, logprobs: Tensor, arrays: Arrays) -> Arrays:
        config, tokens = self._config, {"logprobs": logprobs, "old": logprobs.detach(), **arrays}
        ratio = tokens["ratio"] = policy_ratio(logprobs, tokens.get("log_ratio", logprobs - tokens[self.baseline]))
        gap, on_policy = (tokens["old"] - tokens["engine"]).abs(), ~tokens["off_policy"]
        sums = {
            "tokens": gap.new_ones(len(gap)),
            "logprob_abs_diff": gap,
            "on_policy_gap": gap.where(on_policy, 0.0),
            "on_policy_tokens": on_policy,
            "entropy": tokens.get("entropy", -tokens["old"]),  # Sampled tokens' surprise estimates it at no cost.
        }
        if "clip_fraction" in self._means:
            sums["clip_fraction"] = (clip_ratio(ratio, config) - ratio).abs() > 0
            sums["update_kl"] = tokens[self.baseline] - logprobs
        if "teacher" in tokens:
            sums["teacher_kl"] = tokens["old"] - tokens["teacher"]
            tokens["advantages"] = tokens["advantages"] - config.teacher_coef * sums["teacher_kl"]
        terms = self._corrected(self._objective(tokens, config), tokens)
        sums["objective"] = terms * tokens["weights"]
        if "entropy" in tokens:
            terms = terms - config.entropy_coef * tokens["entropy"]
        if "reference" in tokens:
            sums["kl"] = kl_estimate(logprobs, tokens["reference"], config.kl_estimator or "k3")
        if config.kl_loss_coef:
            terms = terms + config.kl_loss_coef * sums["kl"]
        return sums | {"loss": (terms * tokens["weights"]).sum()}

    def metrics(self, totals: Mapping[str, float], updates: int) -> dict[str, float]:
        """From the sums over a whole step. A mean over no tokens is left out."""
        metrics = {"train/loss": totals["loss"] / updates}
        if self._config.entropy_coef or self._config.kl_loss_coef:
            metrics["train/objective"] = totals["objective"] / updates
        if totals["tokens"]:
            metrics |= {f"train/{name}": totals[name] / totals["tokens"] for name in self._means}
        if totals["on_policy_tokens"] and self._is_sampled:
            metrics["train/on_policy_logprob_abs_diff"] = totals["on_policy_gap"] / totals["on_policy_tokens"]
        return metrics

    def _corrected(self, terms: Tensor, tokens: Arrays) -> Tensor:
        """Weighed by each token's importance."""
        config, correction = self._config, self._config.off_policy_correction
        if "importance" in tokens:
            return terms * tokens["importance"]
        if correction not in ("truncate", "mask") or not self._is_sampled:
            return terms
        weights = importance(tokens["old"], tokens["engine"], config.importance_bounds, mask=correction == "mask")
        return terms * (weights if config.importance_tokens == "all" else weights.where(tokens["off_policy"], 1.0))


@dataclass
class CriticLoss:
    """The sum of `weights` times the clipped squared error of the values against the returns."""

    clip: float
    sums: Sequence[str] = ("loss", "tokens", "value")
    weighted: Collection[str] = ("loss",)
    needs_entropy: bool = False

    def __call__(self, values: Tensor, arrays: Arrays) -> Arrays:
        loss = (value_loss(values, arrays["values"], arrays["returns"], self.clip) * arrays["weights"]).sum()
        return {"loss": loss, "tokens": values.new_ones(len(values)), "value": arrays["values"]}

    def metrics(self, totals: Mapping[str, float], updates: int) -> dict[str, float]:
        return {"critic/loss": totals["loss"] / updates, "critic/value": totals["value"] / max(1, totals["tokens"])}
