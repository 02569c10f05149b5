"""What became of every prompt."""

import enum
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from miles.sample import Group


class Outcome(enum.StrEnum):
    TRAINED = "trained"
    FILTERED = "filtered"
    STALE = "stale"
    FAILED = "failed"


@dataclass
class Ledger:
    """`unwritten` holds the entries since the last batch. A checkpoint carries them, so none is lost or doubled."""

    totals: Counter[str] = field(default_factory=Counter)
    unwritten: list[dict[str, Any]] = field(default_factory=list)

    def settle(self, group: Group, outcome: Outcome) -> None:
        first = group.samples[0]
        entry = {"group": group.number, "row": first.row, "epoch": first.epoch, "outcome": outcome.value}
        self.unwritten.append(entry | {"failed_samples": len(group.samples) - len(group.usable)})
        self.totals[outcome.value] += 1

    def take_entries(self) -> list[dict[str, Any]]:
        entries, self.unwritten = self.unwritten, []
        return entries
