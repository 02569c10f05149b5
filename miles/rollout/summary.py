"""Figures about scored groups."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NotRequired, TypedDict

import numpy as np

from miles.rollout.episode_figures import episode_figures, episode_tally
from miles.rollout.variance import is_varied, length_direction
from miles.sample import Group, Sample, Status, scored_tokens, stored_reply


class Tally(TypedDict):
    """What one group adds to its step's figures, as plain data. The lists have an entry for each usable trajectory."""

    rewards: list[float]
    parts: list[dict[str, float] | None]  # None for one that broke the reward.
    lengths: list[int]
    truncated: list[bool]
    episodes: list[dict[str, Any]]  # Only of those that had one.
    # An older checkpoint's tallies lack these.
    length_direction: NotRequired[int]  # Its sign says which way the rewards go, if length alone decides them.
    surprise: NotRequired[float]  # Minus the sum of the sampled tokens' log-probabilities.


def trajectories(samples: Iterable[Sample]) -> list[list[Sample]]:
    pieces = defaultdict(list)
    for sample in samples:
        pieces[sample.index].append(sample)
    return list(pieces.values())


def trajectory_rewards(group: Group) -> list[float]:
    """One for each usable trajectory, however many samples it came as."""
    return [statistics.fmean(sample.reward or 0.0 for sample in pieces) for pieces in trajectories(group.usable)]


def trajectory_parts(group: Group) -> list[dict[str, float] | None]:
    return [None if any(each.penalized for each in pieces) else _parts(pieces) for pieces in trajectories(group.usable)]


def tally(group: Group) -> Tally:
    found = trajectories(group.usable)
    return Tally(
        rewards=trajectory_rewards(group) if any(sample.reward is not None for sample in group.usable) else [],
        parts=trajectory_parts(group),
        lengths=[sum(map(scored_tokens, pieces)) for pieces in found],
        truncated=[any(sample.status is Status.TRUNCATED for sample in pieces) for pieces in found],
        episodes=list(filter(None, map(episode_tally, found))),
        length_direction=_length_direction(trajectory_rewards(group), found),
        surprise=sum(map(_surprise, group.usable)),
    )


def part_means(by_group: Sequence[Sequence[dict[str, float] | None]]) -> dict[str, float]:
    """A trajectory with no score counts as wrong in the parts that its group has, or in all if that has none."""
    values = defaultdict(list)
    for name, value in (item for group in by_group for parts in group for item in (parts or {}).items()):
        values[name].append(value)
    worst = {name: min(0.0, *found) for name, found in values.items()}
    for group in by_group:
        for name in {name for parts in group for name in parts or ()} if any(p is not None for p in group) else worst:
            values[name] += [worst[name]] * list(group).count(None)
    return {name: statistics.fmean(found) for name, found in values.items()}


def joined(tallies: Sequence[Any], name: str) -> list[Any]:
    return [value for each in tallies for value in each[name]]


def scored_metrics(tallies: Sequence[Tally]) -> dict[str, float]:
    """Over all that was scored, and not only what a filter kept."""
    metrics = {
        "rollout/response_length": statistics.fmean(joined(tallies, "lengths")),
        "rollout/truncated": statistics.fmean(joined(tallies, "truncated")),
        "rollout/penalized": joined(tallies, "parts").count(None),
        **{f"rollout/{name}": value for name, value in episode_figures(tallies).items()},
    }
    if not (rewards := joined(tallies, "rewards")):
        return metrics
    parts = part_means([each["parts"] for each in tallies])
    return {f"reward/part/{name}": value for name, value in parts.items()} | {
        "reward/mean": statistics.fmean(rewards),
        "reward/std": statistics.pstdev(rewards),
        "reward/max": max(rewards),
        "reward/varied_groups": statistics.fmean(len(set(each["rewards"])) > 1 for each in tallies if each["rewards"]),
        **metrics,
        **_entropy([each for each in tallies if "surprise" in each]),
    }


def staleness(group: Group, step: int) -> int:
    return 0 if (oldest := group.oldest_version) is None else step - 1 - oldest


def batch_metrics(groups: Sequence[Group], step: int) -> dict[str, float]:
    stalenesses = [staleness(group, step) for group in groups]
    return {
        "rollout/response_tokens": sum(scored_tokens(sample) for group in groups for sample in group.samples),
        "rollout/staleness_max": max(stalenesses),
        "rollout/staleness_mean": statistics.fmean(stalenesses),
    }


def pass_at(k: int, passes: Sequence[bool]) -> float:
    """The chance that k of these replies, drawn without replacement, include one that passes."""
    return 1 - math.comb(len(passes) - sum(passes), k) / math.comb(len(passes), k)


def _parts(pieces: Sequence[Sample]) -> dict[str, float]:
    names = dict.fromkeys(name for sample in pieces for name in sample.reward_parts)
    return {name: statistics.fmean(s.reward_parts[name] for s in pieces if name in s.reward_parts) for name in names}


def _length_direction(rewards: Sequence[float], found: Sequence[Sequence[Sample]]) -> int:
    """A length term may count tokens, characters or words."""
    measures = (scored_tokens, lambda sample: len(sample.response), lambda sample: _words(sample.response))
    lengths = ([sum(map(measure, pieces)) for pieces in found] for measure in measures)
    return next(filter(None, (length_direction(rewards, each) for each in lengths)), 0) if is_varied(rewards) else 0


def _words(text: str) -> int:
    """Ten times as fast as splitting a long reply."""
    is_space = np.frombuffer(f" {text}".encode(errors="replace"), np.uint8) <= ord(" ")
    return int(np.count_nonzero(is_space[:-1] > is_space[1:]))


def _surprise(sample: Sample) -> float:
    """A group that a plug-in discards is not checked, so its columns may differ in length."""
    if stored := stored_reply(sample):
        return stored.surprise
    logprobs, mask = sample.column("logprobs"), sample.column("loss_mask")
    return -float(logprobs[np.flatnonzero(mask[: len(logprobs)])].sum())


def _entropy(tallies: Sequence[Tally]) -> dict[str, float]:
    """Unlike the trainer's estimate, it covers the replies that have no advantage, which are the most alike."""
    tokens = sum(joined(tallies, "lengths"))
    return {"rollout/entropy": sum(each["surprise"] for each in tallies) / tokens} if tokens else {}
