"""A micro-batch's loss, and what is measured along with it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from miles.algorithms import losses
from miles.algorithms.catalog import algorithm_of, has_reference
from miles.algorithms.plugins import IMPORTANCE, LOSS, plugin_losses
from miles.config.training import AlgorithmConfig
from miles.plugins import load_plugin
from miles.trainer.rank.inputs import Inputs

# What earlier passes found for all of the step's tokens, by `Inputs.places`. Each is there only if it is needed:
# `old`, `engine`, `reference`, `teacher`, `values`, `advantages`, `returns`, `importance` and `trajectory_log_ratio`.
Known = Mapping[str, Tensor]
Sums = dict[str, Tensor]  # Each is added up over its tokens, and then over micro-batches and ranks.


class PolicyLoss:
    def __init__(self, config: AlgorithmConfig) -> None:
        self._config, self._algorithm = config, algorithm_of(config)
        self._plugin = load_plugin(LOSS, config.loss) if config.loss else None
        self.importance = load_plugin(IMPORTANCE, config.importance) if config.importance else None
        sampled = not self._algorithm.supervised
        self._has_ratio = sampled and (config.minibatches > 1 or config.off_policy_correction == "clip")
        means = {
            "logprob_abs_diff": sampled,
            "entropy": sampled or config.entropy_coef,
            "kl": has_reference(config),
            "teacher_kl": config.teacher,
            "clip_fraction": self._has_ratio,
            "update_kl": self._has_ratio,
        }
        self._means = [name for name, applies in means.items() if applies]
        self.sums = ["loss", "objective", "tokens", "on_policy_gap", "on_policy_tokens", *self._means]

    def __call__(self, known: Known, inputs: Inputs, logprobs: Tensor, entropy: Tensor | None) -> tuple[Tensor, Sums]:
        config, own = self._config, {name: column[inputs.places] for name, column in known.items()}
        old, advantages = own.get("old", logprobs.detach()), own.get("advantages", inputs.advantages)
        gap, on_policy = (old - inputs.engine_logprobs).abs(), ~inputs.off_policy
        sums = {
            "tokens": torch.ones_like(gap),
            "logprob_abs_diff": gap,
            "on_policy_gap": torch.where(on_policy, gap, 0.0),
            "on_policy_tokens": on_policy,
            "entropy": -old if entropy is None else entropy,  # Sampled tokens' surprise estimates it at no cost.
        }
        if config.teacher:
            sums["teacher_kl"] = old - own["teacher"]
            advantages = advantages - config.teacher_coef * sums["teacher_kl"]
        tokens = losses.Tokens(
            logprobs, old, inputs.engine_logprobs, advantages, own.get("reference"), own.get("teacher")
        )
        terms = self._objective(tokens, own, sums)
        if "importance" in own:
            terms = terms * own["importance"]
        elif config.off_policy_correction in ("truncate", "mask") and not self._algorithm.supervised:
            terms = terms * self._importance(old, inputs)
        sums["objective"] = terms * inputs.weights
        if entropy is not None:
            terms = terms - config.entropy_coef * entropy
        if has_reference(config):
            sums["kl"] = losses.kl_estimate(logprobs, own["reference"], config.kl_estimator or "k3")
        if config.kl_loss_coef:
            terms = terms + config.kl_loss_coef * sums["kl"]
        loss = (terms * inputs.weights).sum()
        return loss, sums | {"loss": loss}

    def metrics(self, totals: Mapping[str, float], updates: int) -> dict[str, float]:
        """From the sums over a whole step. A mean over no tokens is left out."""
        metrics = {"train/loss": totals["loss"] / updates}
        if self._config.entropy_coef or self._config.kl_loss_coef:
            metrics["train/objective"] = totals["objective"] / updates
        if totals["tokens"]:
            metrics |= {f"train/{name}": totals[name] / totals["tokens"] for name in self._means}
        if totals["on_policy_tokens"] and not self._algorithm.supervised:
            metrics["train/on_policy_logprob_abs_diff"] = totals["on_policy_gap"] / totals["on_policy_tokens"]
        return metrics

    def _objective(self, tokens: losses.Tokens, own: Known, sums: Sums) -> Tensor:
        config, kind, logprobs = self._config, self._algorithm.loss, tokens.logprobs
        clips = config.clip, self._algorithm.clip_high or config.clip
        ratio = None
        if self._has_ratio or kind == "cispo":
            base = tokens.engine_logprobs if config.off_policy_correction == "clip" else tokens.old_logprobs
            sums["update_kl"] = base - logprobs
            ratio = losses.policy_ratio(logprobs, own.get("trajectory_log_ratio", logprobs - base))
            sums["clip_fraction"] = (ratio < 1 - clips[0]) | (ratio > 1 + clips[1])
        if self._plugin:
            return plugin_losses(self._plugin, tokens)
        if kind == "likelihood":
            return -logprobs
        if ratio is None:
            return losses.policy_gradient(logprobs, tokens.advantages)
        if kind == "cispo":
            return losses.cispo(logprobs, ratio, tokens.advantages, *clips)
        return losses.clipped_policy_gradient(ratio, tokens.advantages, *clips, config.dual_clip)

    def _importance(self, old: Tensor, inputs: Inputs) -> Tensor:
        config = self._config
        mask = config.off_policy_correction == "mask"
        weights = losses.importance(old, inputs.engine_logprobs, config.importance_bounds, mask)
        return weights if config.importance_tokens == "all" else torch.where(inputs.off_policy, weights, 1.0)


class CriticLoss:
    def __init__(self, config: AlgorithmConfig) -> None:
        self._clip = config.value_clip
        self.sums = ["loss", "tokens", "value"]

    def __call__(self, known: Known, inputs: Inputs, values: Tensor, _: None) -> tuple[Tensor, Sums]:
        old, returns = known["values"][inputs.places], known["returns"][inputs.places]
        loss = (losses.value_loss(values, old, returns, self._clip) * inputs.weights).sum()
        return loss, {"loss": loss, "tokens": torch.ones_like(old), "value": old}

    def metrics(self, totals: Mapping[str, float], updates: int) -> dict[str, float]:
        return {"critic/loss": totals["loss"] / updates, "critic/value": totals["value"] / max(1, totals["tokens"])}
