"""One step: the forward passes that the algorithm needs first, and then its updates."""

import collections
import itertools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from miles.algorithms.catalog import algorithm_of, reshapes_advantages
from miles.algorithms.plugins import plugin_importance
from miles.algorithms.returns import token_advantages, trajectory_means
from miles.trainer.batch import RankBatch
from miles.trainer.rank.loss import CriticLoss, Known, PolicyLoss
from miles.trainer.rank.models import Learner, Models
from miles.trainer.rank.passes import forward_backward, predict, whole_column


def train_step(models: Models, loss: PolicyLoss, batch: RankBatch) -> dict[str, float]:
    policy, critic = models.policy, models.critic
    config, known = policy.network.spec.algorithm, _before_updates(models, batch)
    device, from_engine = policy.network.device, config.off_policy_correction == "clip"
    metrics: dict[str, float] = {}
    if loss.importance and batch.has_gradient:
        old, engine = (list(known[name].split(batch.lengths.tolist())) for name in ("old", "engine"))
        known["importance"], metrics = plugin_importance(loss.importance, old, engine)

    def for_policy(number: int) -> Known:
        # In the first update the weights are still the old ones.
        own = {name: column for name, column in known.items() if number or name != "old"}
        if not (algorithm_of(config).sequence_ratio and batch.has_gradient and (number or from_engine)):
            return own
        # A pass of its own, because a trajectory's tokens may be in several micro-batches and on several ranks.
        base = known["engine" if from_engine else "old"]
        log_ratios = predict(policy.network, batch.updates[number], len(base)) - base
        lengths = device.upload(torch.tensor(batch.lengths))
        return own | {"trajectory_log_ratio": trajectory_means(log_ratios, lengths)}

    metrics |= _update(policy, "train", loss, batch, for_policy)
    if critic:
        metrics |= _update(critic, "critic", CriticLoss(config), batch, lambda _: known)
    return metrics


def _before_updates(models: Models, batch: RankBatch) -> dict[str, Tensor]:
    """Plain GRPO needs nothing."""
    policy, tokens = models.policy.network, int(batch.lengths.sum())
    config, device = policy.spec.algorithm, policy.device
    everything = list(itertools.chain(*batch.updates))
    others = {
        "reference": models.reference,
        "teacher": models.teacher,
        "values": models.critic and models.critic.network,
    }
    known = {name: predict(network, everything, tokens) for name, network in others.items() if network}
    needs_all = config.kl_reward_coef or (config.importance and batch.has_gradient)
    if needs_all or (len(batch.updates) > 1 and not algorithm_of(config).supervised):
        later = list(itertools.chain(*batch.updates[1:]))
        known["old"] = predict(policy, everything if needs_all else later, tokens)
    ratio_to_engine = algorithm_of(config).sequence_ratio and config.off_policy_correction == "clip"
    if batch.has_gradient and (config.importance or ratio_to_engine):
        known["engine"] = whole_column(policy, everything, "engine_logprobs", tokens)
    if reshapes_advantages(config):
        scores = whole_column(policy, everything, "advantages", tokens)
        lengths = device.upload(torch.tensor(batch.lengths))
        known["advantages"], known["returns"] = token_advantages(config, scores, lengths, known)
    return known


def _update(
    learner: Learner, prefix: str, loss: PolicyLoss | CriticLoss, batch: RankBatch, known_at: Callable[[int], Known]
) -> dict[str, float]:
    network, optimizer, norms = learner.network, learner.optimizer, []
    totals: dict[str, float] = collections.defaultdict(float)
    for number, micro_batches in enumerate(batch.updates):
        optimizer.zero_grad()
        sums = forward_backward(network, optimizer.ddp, micro_batches, loss, known_at(number), batch.has_gradient)
        for name, value in sums.items():
            totals[name] += value
        norms.append(optimizer.step())
    metrics = {f"{prefix}/grad_norm": statistics.fmean(norms), f"{prefix}/lr": optimizer.lr}
    optimizer.advance_schedule()
    return loss.metrics(totals, len(norms)) | metrics
