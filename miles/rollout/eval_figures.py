"""An evaluation's scores. They are over all of its trajectories, and one that failed is wrong."""

import functools
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from miles.config.schema import EvalConfig
from miles.rollout.episode_figures import episode_figures
from miles.rollout.prompt_digests import prompt_digests
from miles.rollout.summary import joined, part_means, pass_at, tally
from miles.sample import Group, Status
from miles.tracking.uncertainty import RowScore, with_stderr

_warn_once = functools.cache(logging.getLogger(__name__).warning)


def eval_figures(
    name: str, groups: Sequence[Group], settings: EvalConfig, digests: Mapping[int, str] | None = None
) -> dict[str, float]:
    tallies = list(map(_with_failures, groups))
    parts, rewards = joined(tallies, "parts"), joined(tallies, "rewards")
    rows = row_scores(groups, digests)
    figures = with_stderr("reward", rows) | {
        "samples": len(rewards),
        "failed": parts.count(None),
        "truncated": sum(joined(tallies, "truncated")) / len(rewards),
    }
    figures |= episode_figures(tallies)
    if settings.samples_per_prompt > 1:
        figures |= _pass_rates(name, [each for each in tallies if each["parts"]], settings, rows)
    return figures | {f"part/{key}": value for key, value in part_means([each["parts"] for each in tallies]).items()}


def row_scores(groups: Sequence[Group], digests: Mapping[int, str] | None = None) -> list[RowScore]:
    """One for each group that has samples. `digests` are by its number, and by default those of its own prompt."""
    groups = [group for group in groups if group.samples]
    prompts = [digests[each.number] for each in groups] if digests else prompt_digests(g.samples[0] for g in groups)
    tallies = list(map(_with_failures, groups))
    wrong, scores = min(0.0, *joined(tallies, "rewards")), []
    for group, prompt, each in zip(groups, prompts, tallies, strict=True):
        own = [wrong if parts is None else value for parts, value in zip(each["parts"], each["rewards"], strict=True)]
        scores.append(RowScore(group.samples[0].row, prompt, math.fsum(own), len(own)))
    return scores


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


def _pass_rates(
    name: str, tallies: Sequence[dict[str, list[Any]]], settings: EvalConfig, rows: Sequence[RowScore]
) -> dict[str, float]:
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
    rates: dict[str, float] = {}
    for k in sizes:
        enough = [(row, each) for row, each in zip(rows, passes, strict=True) if len(each) >= k]
        if chances := [replace(row, total=pass_at(k, each), count=1) for row, each in enough]:
            rates |= with_stderr(f"pass@{k}", chances)
    return rates


def _can_reach_one(scores: Sequence[float]) -> bool:
    """Whole numbers may all be wrong answers. Fractions that stay below 1 are what a penalty leaves."""
    return any(score >= 1 for score in scores) or all(float(score).is_integer() for score in scores)
