"""The link between a pool and those who use it: JSON lines over a Unix socket in a folder that only its user opens."""

import asyncio
import contextlib
import json
import os
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any

from miles.errors import ConfigError, MilesError

# Not under $TMPDIR, which can differ between shells and be too long for a socket's name.
SOCKETS, FOLDER_PREFIX = Path("/tmp"), "miles-pool-"
LONGEST_LINE = 64 << 20

Message = dict[str, Any]


class PoolLost(MilesError):
    """The pool has ended, or has put this job out."""


class Link:
    """One end of a connection between a pool and one of its users."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.is_broken = False
        self.listener: Callable[[Message], None] | None = None  # Takes the pool's orders.

    def send(self, kind: str, **fields: Any) -> None:
        if not self._writer.is_closing():
            self._writer.write(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    def send_error(self, error: MilesError) -> None:
        self.send("error", text=str(error), is_config=isinstance(error, ConfigError))

    async def receive(self) -> Message | None:
        """None once the other side is gone. An error that it sent is raised."""
        line = b""
        with contextlib.suppress(ConnectionError):
            line = await self._reader.readline()
        message = json.loads(line) if line.endswith(b"\n") else None
        self.is_broken |= message is None or message["kind"] == "error"
        if message and message["kind"] == "error":
            raise (ConfigError if message["is_config"] else PoolLost)(message["text"])
        return message

    def close(self) -> None:
        self._writer.close()


def pool_sockets() -> list[Path]:
    """Each is named for its pool. Another user's folder is never trusted."""
    found: list[Path] = []
    for folder in SOCKETS.glob(f"{FOLDER_PREFIX}*"):
        with contextlib.suppress(OSError):
            facts = folder.lstat()
            if facts.st_uid == os.getuid() and stat.S_ISDIR(facts.st_mode) and not facts.st_mode & 0o077:
                found += folder.iterdir()
    return sorted(found, key=lambda path: path.name)


async def connect(name: str) -> Link | None:
    for path in pool_sockets():
        if path.name == name:
            with contextlib.suppress(ConnectionError, FileNotFoundError):  # A pool that has just ended.
                return Link(*await asyncio.open_unix_connection(path, limit=LONGEST_LINE))
    return None
