"""What the readers of all formats share."""

import gzip
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

# A record that cannot be read comes as a BadRecord, so that the reader can go on and find the others.
Records = Iterator[tuple[int, Any]]

CHUNK = 2**20
UNDECODED = re.compile("[\0\udc80-\udcff]")


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_bytes(path: Path) -> IO[bytes]:
    return _opener(path)(path, "rb")


def open_text(path: Path) -> IO[str]:
    # Bad bytes pass through as surrogates, to be refused with the line that they are on.
    return _opener(path)(path, "rt", encoding="utf-8-sig", errors="surrogateescape")


def _opener(path: Path) -> Any:
    return gzip.open if path.suffix.lower() == ".gz" else open
