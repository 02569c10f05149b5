"""Figures for each named source, in training and in evaluation."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from miles.config.schema import EvalConfig
from miles.rollout.eval_figures import eval_figures
from miles.rollout.ledger import TALLY, Outcome
from miles.rollout.summary import joined, tally
from miles.sample import Group


def source_metrics(entries: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """From a step's ledger entries, so over all that was scored. A source that the step did not draw has none."""
    metrics: dict[str, float] = {}
    for name in dict.fromkeys(entry["source"] for entry in entries if "source" in entry):
        own = [entry for entry in entries if entry.get("source") == name]
        tallies = [entry[TALLY] for entry in own]
        metrics |= _mean(f"reward/by/{name}", joined(tallies, "rewards"))
        figures = {
            "samples": len(lengths := joined(tallies, "lengths")),
            "failed": sum(entry["failed_samples"] for entry in own),
            "filtered_groups": sum(entry["outcome"] == Outcome.FILTERED for entry in own),
            **_mean("response_length", lengths),
            **_mean("truncated", joined(tallies, "truncated")),
        }
        metrics |= {f"rollout/by/{name}/{key}": value for key, value in figures.items()}
    return metrics


def source_figures(
    name: str, groups: Sequence[Group], settings: EvalConfig, digests: Mapping[int, str] | None = None
) -> dict[str, float]:
    """An evaluation set's mean length and, if it mixes sources, all of its figures for each."""
    figures = _length(groups)
    sources = dict.fromkeys(group.samples[0].source for group in groups if group.samples)
    for source in filter(None, sources) if len(sources) > 1 else ():
        own = [group for group in groups if group.samples and group.samples[0].source == source]
        found = eval_figures(f"{name}/by/{source}", own, settings, digests) | _length(own)
        figures |= {f"by/{source}/{key}": value for key, value in found.items()}
    return figures


def _length(groups: Sequence[Group]) -> dict[str, float]:
    return _mean("response_length", joined(list(map(tally, groups)), "lengths"))


def _mean(key: str, values: Sequence[float]) -> dict[str, float]:
    return {key: statistics.fmean(values)} if values else {}
