"""An evaluation's scores. They are over all of its trajectories, and one that failed is wrong."""

import functools
import logging
import statistics
from collections.abc import Sequence
from typing import Any

from miles.config.schema import EvalConfig
from miles.rollout.episode_figures import episode_figures
from miles.rollout.summary import joined, part_means, pass_at, tally
from miles.sample import Group, Status

_warn_once = functools.cache(logging.getLogger(__name__).warning)


def eval_figures(name: str, groups: Sequence[Group], settings: EvalConfig) -> dict[str, float]:
    tallies = list(map(_with_failures, groups))
    parts, rewards = joined(tallies, "parts"), joined(tallies, "rewards")
    wrong = min(0.0, *rewards)
    figures = {
        "reward": statistics.fmean(wrong if own is None else each for own, each in zip(parts, rewards, strict=True)),
        "samples": len(rewards),
        "failed": parts.count(None),
        "truncated": sum(joined(tallies, "truncated")) / len(rewards),
    }
    figures |= episode_figures(tallies)
    if settings.samples_per_prompt > 1:
        figures |= _pass_rates(name, tallies, settings)
    return figures | {f"part/{key}": value for key, value in part_means([each["parts"] for each in tallies]).items()}


def _with_failures(group: Group) -> dict[str, list[Any]]:
    """A trajectory that has a failed piece gets an entry like that of one which broke the reward."""
    failed = {sample.index for sample in group.samples if sample.status is Status.FAILED}
    found = tally(Group(group.number, [sample for sample in group.samples if sample.index not in failed]))
    rewards = found["rewards"] or [0.0] * len(found["parts"])
    return {
        "rewards": rewards + [0.0] * len(failed),
        "parts": found["parts"] + [None] * len(failed),
        "truncated": found["truncated"],
        "episodes": found["episodes"],
    }


def _pass_rates(name: str, tallies: Sequence[dict[str, list[Any]]], settings: EvalConfig) -> dict[str, float]:
    part, count = settings.pass_part, settings.samples_per_prompt
    threshold = 1.0 if settings.pass_threshold is None else settings.pass_threshold
    by_prompt = [
        [
            None if parts is None else parts.get(part) if part else reward
            for parts, reward in zip(each["parts"], each["rewards"], strict=True)
        ]
        for each in tallies
    ]
    scores = [score for each in by_prompt for score in each if score is not None]
    if part and not scores:
        known = ", ".join(sorted({key for parts in joined(tallies, "parts") for key in parts or ()})) or "none"
        _warn_once(f'"{name}" has no pass@k: eval.pass_part={part} is not among the reward\'s parts ({known}).')
        return {}
    if settings.pass_threshold is None and not _can_reach_one(scores):
        _warn_once(
            f'"{name}" has no pass@k: a pass is a score of 1, which this reward seems unable to give. '
            "Set eval.pass_part or eval.pass_threshold."
        )
        return {}
    passes = [[score is not None and score >= threshold for score in each] for each in by_prompt]
    sizes = sorted({*(2**i for i in range(count.bit_length())), count})
    chances = {k: [pass_at(k, each) for each in passes if len(each) >= k] for k in sizes}
    return {f"pass@{k}": statistics.fmean(found) for k, found in chances.items() if found}


def _can_reach_one(scores: Sequence[float]) -> bool:
    """Whole numbers may all be wrong answers. Fractions that stay below 1 are what a penalty leaves."""
    return any(score >= 1 for score in scores) or all(float(score).is_integer() for score in scores)
