"""What became of every prompt."""

import enum
from typing import Any

from miles.sample import Group

TALLY = "tally"  # Stays with an entry until its step's figures are made, in a checkpoint too, and is not written.


class Outcome(enum.StrEnum):
    """How a group ended."""

    TRAINED = "trained"
    FILTERED = "filtered"
    STALE = "stale"
    FAILED = "failed"


def ledger_entry(group: Group, outcome: Outcome) -> dict[str, Any]:
    first = group.samples[0]
    entry = {"group": group.number, "row": first.row, "epoch": first.epoch, "outcome": outcome.value}
    entry |= {"source": first.source} if first.source else {}
    return entry | {"failed_samples": len(group.samples) - len(group.usable)}
