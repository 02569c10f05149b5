"""A run's evaluation scores, cut into stretches at its changes: only scores of one stretch can be compared."""

import math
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


def losses_in(record: Mapping[str, Any], kind: str) -> dict[str, float]:
    """One that is not finite is null in the metrics' file, and infinite here."""
    found = {name[1]: value for key, value in record.items() if (name := re.fullmatch(f"{kind}/([^/]+)/loss", key))}
    return {name: math.inf if value is None or math.isnan(value) else value for name, value in found.items()}


def sets_in(record: Mapping[str, Any], kind: str) -> set[str]:
    """Those that have a score."""
    return {*rewards_in(record, kind), *losses_in(record, kind)}


class Scores:
    """A run's evaluation scores, by stretch. `stretches` has the rewards, and `losses` the validation losses.

    `changed_at` has the step of each change. That step's evaluation is the earlier stretch's last.
    """

    def __init__(self, changed_at: Iterable[int], records: Iterable[Mapping[str, Any]] = ()) -> None:
        self._starts = sorted({0, *changed_at})
        self._names: set[str] = set()
        self.stretches: list[Stretch] = [{} for _ in self._starts]
        self.losses: list[Stretch] = [{} for _ in self._starts]
        for record in records:
            self.add(record)

    @classmethod
    def of(cls, folder: Path) -> "Scores":
        changed_at = (change["step"] for change in stream_records(folder / CHANGES))
        return cls(changed_at, stream_records(folder / "metrics.jsonl"))

    def add(self, record: Mapping[str, Any]) -> None:
        step = record["step"]
        for stretches, read in (self.stretches, rewards_in), (self.losses, losses_in):
            if found := read(record, EVAL):
                stretches[sum(start < step for start in self._starts[1:])][step] = found
                self._names |= found.keys()
            if step in self._starts and (found := read(record, BASELINE)):
                stretches[self._starts.index(step)][step] = found

    def kind_of(self, stretch: int, step: int) -> str:
        """Which of a step's evaluations belongs to the stretch with this number."""
        return BASELINE if stretch and step == self._starts[stretch] else EVAL

    def is_ranked(self, step: int) -> bool:
        """Whether it was evaluated in the last stretch."""
        return step in self.stretches[-1] or step in self.losses[-1]

    def has_evaluated(self, name: str) -> bool:
        """Other than as a baseline."""
        return name in self._names

    def best_steps(self, among: Sequence[int]) -> list[int]:
        """That of each stretch in which one of these steps was evaluated. Of equals, the later."""
        ranked = map(_merits, self.stretches, self.losses)
        rivals = ([(merits[step], step) for step in among if step in merits] for merits in ranked)
        return [max(each)[1] for each in rivals if each]

    def beats(self, step: int, others: Sequence[int]) -> bool:
        """In the last stretch. Step 0 is no rival, since no checkpoint has it."""
        merits = _merits(self.stretches[-1], self.losses[-1])
        return step in merits and all(merits[step] > merits[other] for other in others if other and other in merits)


def _merits(rewards: Stretch, losses: Stretch) -> dict[int, float]:
    """By step, and higher is better: the sets' mean reward, or where there is none their mean loss, negated."""
    sign, scores = (1, rewards) if rewards else (-1, losses)
    return {step: sign * statistics.fmean(each.values()) for step, each in scores.items()}
