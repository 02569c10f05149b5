"""What became of a run's prompts, in all."""

import contextlib
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import msgspec

from miles.errors import ConfigError

_WORST_ROWS = 10


class _Entry(msgspec.Struct, gc=False):
    """The fields of a ledger's line that the report counts."""

    row: int
    outcome: str
    failed_samples: int


def summarize_ledger(path: Path) -> dict[str, Any]:
    """A long run has many millions of entries, so they are decoded in blocks and not kept."""
    outcomes: Counter[str] = Counter()
    dropped: dict[int, Counter[str]] = defaultdict(Counter)
    failed_samples, decoder = 0, msgspec.json.Decoder(_Entry)
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        while block := file.read(1 << 20) + file.readline():
            try:
                entries = decoder.decode_lines(block[: block.rfind(b"\n") + 1])
            except msgspec.DecodeError as error:
                raise ConfigError(f"{path} has a damaged line ({error}). Remove that line.") from None
            outcomes.update([entry.outcome for entry in entries])
            failed_samples += sum([entry.failed_samples for entry in entries])
            for entry in entries:
                if entry.outcome != "trained":
                    dropped[entry.row][entry.outcome] += 1
            if not block.endswith(b"\n"):
                break
    worst = sorted(dropped, key=lambda row: (-dropped[row].total(), row))[:_WORST_ROWS]
    return {
        "outcomes": outcomes,
        "failed_samples": failed_samples,
        "dropped_rows": [{"row": row, "outcomes": dropped[row]} for row in worst],
    }
