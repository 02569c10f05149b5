"""A run's record of its sandboxes: one file for each, from before it is made until it is known to be gone.

A file with a `cause` is a marker: the removal was tried, and could not be confirmed.
"""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from miles.agents.sandbox.base import SandboxSpec
from miles.files import write_text

FOLDER = "sandboxes"
LEFT_BEHIND = "Its run ended while it was in use."


@dataclass(frozen=True)
class Record:
    """A sandbox that may exist: where it is, and how to remove it."""

    attempt: str
    host: str
    runner_pid: int
    kind: str
    spec: SandboxSpec
    cause: str | None = None


class Markers:
    """A run's `sandboxes/` folder. A host with a marker in it takes no new attempt."""

    def __init__(self, run: Path) -> None:
        self._run, self._folder = run, run / FOLDER
        self._marked = {record.attempt: record for record in self.records() if record.cause}

    def records(self) -> list[Record]:
        found = (json.loads(path.read_bytes()) for path in sorted(self._folder.glob("miles-agent-*.json")))
        return [Record(**each | {"spec": SandboxSpec(**each["spec"])}) for each in found]

    def enter(self, record: Record) -> None:
        write_text(self._path(record), json.dumps(asdict(record), indent=2))

    def clear(self, record: Record) -> None:
        self._path(record).unlink(missing_ok=True)
        self._marked.pop(record.attempt, None)

    def mark(self, record: Record, cause: str) -> None:
        """The first cause is kept, because later ones tend to follow from it."""
        if record.attempt not in self._marked:
            self._marked[record.attempt] = replace(record, cause=cause)
            self.enter(self._marked[record.attempt])

    def refusal(self, host: str) -> str | None:
        for record in list(self._marked.values()):
            if not self._path(record).exists():  # `miles cleanup` has cleared it.
                del self._marked[record.attempt]
            elif record.host == host:
                return (
                    f"The sandbox {record.spec.name} may still be on {host}, so no attempt starts there: "
                    f"{record.cause}\nOn that host, run: miles cleanup {self._run}"
                )
        return None

    def _path(self, record: Record) -> Path:
        return self._folder / f"{record.spec.name}.json"
