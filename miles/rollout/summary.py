"""Figures about scored groups."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from miles.sample import Group, Status, column


def trajectory_rewards(group: Group) -> list[float]:
    """One for each usable trajectory, however many samples it came as."""
    pieces = defaultdict(list)
    for sample in group.usable:
        pieces[sample.index].append(sample.reward or 0.0)
    return [statistics.fmean(rewards) for rewards in pieces.values()]


def reward_parts(groups: Sequence[Group]) -> dict[str, float]:
    parts = defaultdict(list)
    for sample in (sample for group in groups for sample in group.usable):
        for name, value in sample.reward_parts.items():
            parts[name].append(value)
    return {name: statistics.fmean(values) for name, values in parts.items()}


def truncated_share(groups: Sequence[Group]) -> float:
    return statistics.fmean(sample.status is Status.TRUNCATED for group in groups for sample in group.usable)


def staleness(group: Group, step: int) -> int:
    return 0 if (oldest := group.oldest_version) is None else step - 1 - oldest


def reward_metrics(groups: Sequence[Group]) -> dict[str, float]:
    if all(sample.reward is None for group in groups for sample in group.usable):
        return {}
    by_group = [trajectory_rewards(group) for group in groups]
    rewards = [reward for each in by_group for reward in each]
    return {f"reward/part/{name}": value for name, value in reward_parts(groups).items()} | {
        "reward/mean": statistics.fmean(rewards),
        "reward/std": statistics.pstdev(rewards),
        "reward/varied_groups": statistics.fmean(len(set(each)) > 1 for each in by_group),
    }


def batch_metrics(groups: Sequence[Group], step: int) -> dict[str, float]:
    tokens = sum(int(np.count_nonzero(column(sample, "loss_mask"))) for group in groups for sample in group.samples)
    stalenesses = [staleness(group, step) for group in groups]
    return reward_metrics(groups) | {
        "rollout/response_tokens": tokens,
        "rollout/response_length": tokens / sum(len({sample.index for sample in group.samples}) for group in groups),
        "rollout/truncated": truncated_share(groups),
        "rollout/staleness_max": max(stalenesses),
        "rollout/staleness_mean": statistics.fmean(stalenesses),
    }


def pass_at(k: int, rewards: Sequence[float]) -> float:
    """The chance that k of these replies, drawn without replacement, include one with a reward of at least 1."""
    wrong = sum(reward < 1 for reward in rewards)
    return 1 - math.comb(wrong, k) / math.comb(len(rewards), k)
