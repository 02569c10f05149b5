"""A run's evaluation scores, cut into stretches at its changes: only scores of one stretch can be compared."""

import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from miles.files import stream_records

CHANGES = "changes.jsonl"
EVAL, BASELINE = "eval", "baseline"  # What a metric's name begins with. A baseline is a stretch's first evaluation.

Stretch = dict[int, dict[str, float]]  # Each set's reward, by step.


def rewards_in(record: Mapping[str, Any], kind: str) -> dict[str, float]:
    return {found[1]: value for key, value in record.items() if (found := re.fullmatch(f"{kind}/([^/]+)/reward", key))}


class Scores:
    """A run's evaluation scores, by stretch.

    `changed_at` has the step of each change. That step's evaluation is the earlier stretch's last.
    """

    def __init__(self, changed_at: Iterable[int], records: Iterable[Mapping[str, Any]] = ()) -> None:
        self._starts = sorted({0, *changed_at})
        self._names: set[str] = set()
        self.stretches: list[Stretch] = [{} for _ in self._starts]
        for record in records:
            self.add(record)

    @classmethod
    def of(cls, folder: Path) -> "Scores":
        changed_at = (change["step"] for change in stream_records(folder / CHANGES))
        return cls(changed_at, stream_records(folder / "metrics.jsonl"))

    def add(self, record: Mapping[str, Any]) -> None:
        step = record["step"]
        if rewards := rewards_in(record, EVAL):
            self.stretches[sum(start < step for start in self._starts[1:])][step] = rewards
            self._names |= rewards.keys()
        if step in self._starts and (rewards := rewards_in(record, BASELINE)):
            self.stretches[self._starts.index(step)][step] = rewards

    def has_evaluated(self, name: str) -> bool:
        """Other than as a baseline."""
        return name in self._names

    def best_steps(self, among: Sequence[int]) -> list[int]:
        """That of each stretch in which one of these steps was evaluated. Of equals, the later."""
        means = ([(_mean(stretch[step]), step) for step in among if step in stretch] for stretch in self.stretches)
        return [max(each)[1] for each in means if each]

    def beats(self, step: int, others: Sequence[int]) -> bool:
        """In the last stretch. Step 0 is no rival, since no checkpoint has it."""
        stretch = self.stretches[-1]
        rivals = (_mean(stretch[other]) for other in others if other and other in stretch)
        return step in stretch and all(_mean(stretch[step]) > rival for rival in rivals)


def _mean(rewards: Mapping[str, float]) -> float:
    return statistics.fmean(rewards.values())
