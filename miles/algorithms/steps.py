"""Each algorithm's step, over the trainer's verbs. Every rank runs it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

from miles.algorithms.losses import CriticLoss, PolicyLoss
from miles.algorithms.returns import token_advantages, trajectory_means
from miles.trainer.micro_batch import RankBatch
from miles.trainer.spec import POLICY
from miles.trainer.verbs import Arrays, Verbs

if TYPE_CHECKING:
    from torch import Tensor

    from miles.algorithms.catalog import Algorithm

Metrics = dict[str, float]
# From each trajectory's old and engine's log-probabilities to a weight for each of the step's tokens.
Importance = Callable[[list["Tensor"], list["Tensor"]], tuple["Tensor", Metrics]]


def policy_gradient(algorithm: Algorithm, trainer: Verbs, batch: RankBatch) -> Metrics:
    """GRPO and its kin, REINFORCE++ and distillation. Plain GRPO makes no pass before its update."""
    known = _frozen_logprobs(trainer, batch) | _old_logprobs(algorithm, trainer, batch)
    if algorithm.reshapes_advantages:
        known["advantages"], _ = token_advantages(algorithm, trainer.array("advantages"), trainer.lengths, known)
    return _update_policy(algorithm, trainer, batch, known)


def actor_critic(algorithm: Algorithm, trainer: Verbs, batch: RankBatch) -> Metrics:
    """PPO: the policy learns from GAE over the critic's values, and the critic from the returns."""
    known = _frozen_logprobs(trainer, batch) | _old_logprobs(algorithm, trainer, batch)
    known["values"] = trainer.forward("critic", batch.updates)
    rewards = trainer.array("advantages")
    known["advantages"], known["returns"] = token_advantages(algorithm, rewards, trainer.lengths, known)
    metrics = _update_policy(algorithm, trainer, batch, known)
    loss, totals = CriticLoss(algorithm.config.value_clip), Counter[str]()
    for update in batch.updates:
        totals.update(trainer.forward_backward("critic", update, loss, known))
        trainer.optim_step("critic")
    return metrics | loss.metrics(totals, len(batch.updates))


def supervised(algorithm: Algorithm, trainer: Verbs, batch: RankBatch) -> Metrics:
    """No policy sampled the tokens, so there is no old one to compare with."""
    return _update_policy(algorithm, trainer, batch, _frozen_logprobs(trainer, batch))


def _frozen_logprobs(trainer: Verbs, batch: RankBatch) -> dict[str, Tensor]:
    return {name: trainer.forward(name, batch.updates) for name in ("reference", "teacher") if name in trainer.models}


def _old_logprobs(algorithm: Algorithm, trainer: Verbs, batch: RankBatch) -> dict[str, Tensor]:
    """The policy's before the step. The first update finds its own, unless something needs them before it."""
    if algorithm.config.kl_reward_coef or algorithm.importance:
        return {"old": trainer.forward(POLICY, batch.updates)}
    return {"old": trainer.forward(POLICY, batch.updates[1:])} if len(batch.updates) > 1 else {}


def _update_policy(algorithm: Algorithm, trainer: Verbs, batch: RankBatch, known: Arrays) -> Metrics:
    loss = PolicyLoss(algorithm.objective, algorithm.config, is_sampled=not algorithm.supervised)
    totals, metrics = Counter[str](), Metrics()
    if algorithm.importance and batch.has_gradient:
        old, engine = (list(each.split(batch.lengths.tolist())) for each in (known["old"], trainer.array("engine")))
        weights, metrics = algorithm.importance(old, engine)
        known = {**known, "importance": weights}
    pools_ratio = algorithm.sequence_ratio and batch.has_gradient
    if pools_ratio and loss.baseline == "engine":
        known = {**known, "engine": trainer.array("engine")}
    for number, update in enumerate(batch.updates):
        own = dict(known)
        if number == 0:
            own.pop("old", None)  # The weights are still the old ones, so the ratio to them is exactly 1.
        if pools_ratio and loss.baseline in own:
            # A pass of its own, because a trajectory's tokens may be in several micro-batches and on several ranks.
            log_ratios = trainer.forward(POLICY, [update]) - own[loss.baseline]
            own["log_ratio"] = trajectory_means(log_ratios, trainer.lengths)
        totals.update(trainer.forward_backward(POLICY, update, loss, own))
        trainer.optim_step(POLICY)
    return metrics | loss.metrics(totals, len(batch.updates))
