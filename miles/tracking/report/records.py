"""Reads a run's JSON lines while its driver may be writing them."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from miles.errors import ConfigError


def stream_records(path: Path) -> Iterator[dict[str, Any]]:
    """A line without its end is still being written, or was cut by a kill. A resume removes files."""
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.endswith(b"\n") and line.strip():
                try:
                    yield dict(json.loads(line))
                except (ValueError, TypeError) as error:
                    raise ConfigError(f"{path}, line {number} is damaged ({error}). Remove that line.") from None
