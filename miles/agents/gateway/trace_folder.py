"""A run's traces on disk, kept within a size."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from miles.agents.sandbox.disk import BLOCK

FOLDER = "traces"
_MARK = ".bounded"


class TraceFolder:
    """A run's `traces/`, which loses its oldest files as it passes `max_bytes`. It is read once, and then tallied.

    Traces from a release that had no bound are older than the folder's mark. They are not counted, and stay.
    """

    def __init__(self, run: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes = run / FOLDER, max_bytes
        self._folder.mkdir(exist_ok=True)
        if not (mark := self._folder / _MARK).exists():
            mark.touch()
        since = mark.stat().st_mtime_ns
        self._oldest_first = deque((name, size) for written, name, size in sorted(self._found()) if written >= since)
        self._bytes = sum(size for _, size in self._oldest_first)
        self._lock = threading.Lock()
        self._trim()

    def add(self, path: Path) -> None:
        """Counts a trace that has just been written. The newest always stays."""
        size = _on_disk(path.stat())
        with self._lock:
            self._oldest_first.append((str(path.relative_to(self._folder)), size))
            self._bytes += size
            self._trim()

    def _found(self) -> Iterator[tuple[int, str, int]]:
        for path in self._folder.glob("*/*.json"):  # Also what a kill has left half written.
            with contextlib.suppress(FileNotFoundError):
                facts = path.stat()
                yield facts.st_mtime_ns, str(path.relative_to(self._folder)), _on_disk(facts)

    def _trim(self) -> None:
        while self._bytes > self._max_bytes and len(self._oldest_first) > 1:
            name, size = self._oldest_first.popleft()
            (self._folder / name).unlink(missing_ok=True)
            self._bytes -= size


def _on_disk(facts: os.stat_result) -> int:
    return facts.st_size + -facts.st_size % BLOCK
