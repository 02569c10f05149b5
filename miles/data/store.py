"""Keeps what was read of the data out of memory."""

import hashlib
import os
import tempfile
import weakref
from array import array
from contextlib import suppress
from typing import IO

from miles.errors import MilesError


class Store:
    """Rows of bytes in a nameless file: they take little memory, and editing the data cannot disturb a run."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=2**20)  # noqa: SIM115
        self._ends = array("q", [0])
        self.hash = hashlib.sha256()
        weakref.finalize(self, _discard, self._file)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def append(self, encoded: bytes) -> int:
        """Returns its row."""
        try:
            self._ends.append(self._ends[-1] + self._file.write(encoded))
        except OSError as error:
            raise _no_room(error) from None
        self.hash.update(encoded)
        return len(self._ends) - 2

    def flush(self) -> None:
        try:
            self._file.flush()
        except OSError as error:
            raise _no_room(error) from None

    def __getitem__(self, row: int) -> bytes:
        self.flush()
        start, end = self._ends[row : row + 2]
        return os.pread(self._file.fileno(), end - start, start)


def _no_room(error: OSError) -> MilesError:
    return MilesError(
        f"Cannot keep the prompts in {tempfile.gettempdir()}: {error.strerror}. Free some space there, or set TMPDIR."
    )


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # Closing tries a failed write again.
        file.close()
