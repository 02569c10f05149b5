"""One driver at a time in a run's folder."""

import contextlib
import errno
import fcntl
import os
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from miles.errors import ConfigError

HEARTBEAT_S = 10.0
EXPIRY_S = 60.0


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """On one host the kernel's lock ends with its owner. Not every shared file system passes that lock to other
    hosts, so the owner also keeps the file fresh, and they take it over once it has gone stale."""
    host = socket.gethostname()
    with path.open("a+") as file:
        file.seek(0)
        owner = file.read().split()
        age = time.time() - os.fstat(file.fileno()).st_mtime
        is_held = bool(owner) and owner[0] != host and age < EXPIRY_S
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            is_held |= error.errno == errno.EWOULDBLOCK or (bool(owner) and age < EXPIRY_S)
        if is_held:
            who = f" by process {owner[-1]} on {owner[0]}" if owner else ""
            raise ConfigError(
                f"run.dir={path.parent} is in use{who}. Stop that run, or name another folder. "
                f"The lock of a run that died on another host expires after {EXPIRY_S:g} s."
            )
        file.truncate(0)
        print(host, os.getpid(), file=file, flush=True)
        released = threading.Event()
        heart = threading.Thread(target=_beat, args=[path, released], daemon=True)
        heart.start()
        try:
            yield
        finally:
            released.set()
            heart.join()
            file.truncate(0)


def _beat(path: Path, released: threading.Event) -> None:
    while not released.wait(HEARTBEAT_S):
        with contextlib.suppress(OSError):
            os.utime(path)
