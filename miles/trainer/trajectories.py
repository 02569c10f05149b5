"""From a step's groups to its trajectories, with what the rewards alone say of each. Runs in the driver."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from miles.algorithms.advantages import overlong_penalty
from miles.algorithms.catalog import algorithm_of
from miles.algorithms.plugins import plugin_advantages
from miles.errors import MilesError
from miles.sample import Group, Sample, column
from miles.trainer.spec import TrainerSpec
from miles.trainer.trie import Array


@dataclass(frozen=True)
class Trajectory:
    samples: list[Sample]
    advantages: Sequence[float | Array]  # For each sample: one number, or one for each of its response tokens.

    @property
    def tokens(self) -> int:
        return sum(int(np.count_nonzero(column(sample, "loss_mask"))) for sample in self.samples)

    @property
    def has_advantage(self) -> bool:
        return any(each != 0 if isinstance(each, float) else each.any() for each in self.advantages)


def score_trajectories(groups: Sequence[Group], spec: TrainerSpec) -> list[Trajectory]:
    """Also sets `sample.advantage`, unless the algorithm learns from no reward."""
    algorithm, trajectories = algorithm_of(spec.algorithm), []
    soft_tokens = int(algorithm.overlong_share * spec.max_new_tokens)
    for group in groups:
        by_index: dict[int, list[Sample]] = {}
        for sample in group.usable:
            by_index.setdefault(sample.index, []).append(sample)
        episodes = list(by_index.values())
        masks = ([column(sample, "loss_mask") for sample in samples] for samples in episodes)
        penalties = [overlong_penalty(each, spec.max_new_tokens, soft_tokens) for each in masks]
        if spec.algorithm.advantage and episodes:
            trajectories += _by_plugin(spec.algorithm.advantage, episodes, penalties)
        elif algorithm.advantages:
            rewards = [statistics.mean(map(_reward, e)) - less for e, less in zip(episodes, penalties, strict=True)]
            for samples, advantage in zip(episodes, algorithm.advantages(rewards), strict=True):
                trajectories.append(Trajectory(samples, [advantage] * len(samples)))
                for sample in samples:
                    sample.advantage = advantage
        else:
            trajectories += [Trajectory(samples, [0.0] * len(samples)) for samples in episodes]
    return trajectories


def token_weights(trajectories: Sequence[Trajectory], spec: TrainerSpec) -> list[float]:
    """For each trajectory of one update, the share that each of its scored tokens has in the loss."""
    reduction, count = algorithm_of(spec.algorithm).reduction, len(trajectories)
    if reduction == "constant":
        return [1 / (count * spec.max_new_tokens) for _ in trajectories]
    if reduction == "token":
        return [1 / max(1, sum(trajectory.tokens for trajectory in trajectories))] * count
    return [1 / (count * max(1, trajectory.tokens)) for trajectory in trajectories]


def sample_name(sample: Sample) -> str:
    return f"Sample {sample.index} of row {sample.row}"


def _by_plugin(name: str, episodes: list[list[Sample]], penalties: list[float]) -> list[Trajectory]:
    shown = [
        replace(sample, reward=_reward(sample) - penalty) if penalty else sample
        for samples, penalty in zip(episodes, penalties, strict=True)
        for sample in samples
    ]
    results = iter(plugin_advantages(name, shown))
    trajectories = [Trajectory(samples, [next(results) for _ in samples]) for samples in episodes]
    for trajectory in trajectories:
        for sample, advantages in zip(trajectory.samples, trajectory.advantages, strict=True):
            scored = np.asarray(advantages)[np.flatnonzero(column(sample, "loss_mask"))]
            sample.advantage = float(scored.mean()) if len(scored) else 0.0
    return trajectories


def _reward(sample: Sample) -> float:
    if sample.reward is None:
        raise MilesError(f"{sample_name(sample)} has no reward. Give it one, or call sample.fail().")
    return float(sample.reward)
