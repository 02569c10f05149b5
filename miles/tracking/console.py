"""The user's terminal: lines that stay, and one status line that changes. A closed terminal never stops a run."""

import contextlib
import logging
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from miles.secrecy import masked

_ERASE = "\r\x1b[K"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def size(nbytes: float) -> str:
    return f"{nbytes / 2**30:.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.0f} MiB"


def printable(text: str) -> str:
    """A model's or a file's control characters must not drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else c.encode("unicode_escape").decode() for c in text)


def write(text: str, *, error: bool = False) -> None:
    stream, text = sys.stderr if error else sys.stdout, masked(text)
    try:
        stream.write(text.encode(stream.encoding or "utf-8", "backslashreplace").decode(stream.encoding or "utf-8"))
        stream.flush()
    except OSError:
        # Libraries flush these streams too, as Python does when it exits, and would meet the same error.
        closed = [fd for fd in (1, 2) if os.path.sameopenfile(fd, stream.fileno())]
        with open(os.devnull, "wb") as nowhere:
            for descriptor in closed:
                os.dup2(nowhere.fileno(), descriptor)


def status(text: str) -> None:
    if sys.stdout.isatty():
        write(_ERASE + text[: shutil.get_terminal_size().columns - 1])


class _Terminal(logging.Handler):
    """A handler that prints each record after the time since the start."""

    def __init__(self) -> None:
        super().__init__()
        self._start = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        status("")
        is_warning = record.levelno >= logging.WARNING
        text = f"{'Warning: ' * is_warning}{printable(record.getMessage())}"
        write(f"[{duration(time.monotonic() - self._start):>5}] {text}\n", error=is_warning)


class _File(logging.FileHandler):
    """A handler for a log file, which masks secrets and outlasts a full disk."""

    def format(self, record: logging.LogRecord) -> str:
        return masked(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported by the save that it fails."""

    def close(self) -> None:
        with contextlib.suppress(OSError):
            super().close()


@contextlib.contextmanager
def _logging_to(handler: logging.Handler) -> Iterator[None]:
    logger = logging.getLogger("miles")
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        status("")
        logger.removeHandler(handler)
        handler.close()


def logging_to_terminal(quiet: bool = False) -> contextlib.AbstractContextManager[None]:
    handler = _Terminal()
    handler.setLevel(logging.WARNING if quiet else logging.INFO)
    return _logging_to(handler)


def logging_to_file(path: Path) -> contextlib.AbstractContextManager[None]:
    handler = _File(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    return _logging_to(handler)
