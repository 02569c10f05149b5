"""Starts a program again without its imports: a process that has made them forks each of its runs.

The fork server runs under a guard, with a socket to its owner as its standard input. It has one child at a time.
"""

import contextlib
import gc
import os
import select
import shutil
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from miles.cluster.guard import Guarded, adopt_orphans, die_with_parent, kill_descendants, reap

_START, _END, _ENDED = b"s", b"e", b"x"
_POLL_S = 0.05


class ForkServer:
    """A command that calls `fork_each_run`, as its owner sees it. Its first run starts at once."""

    def __init__(self, command: Sequence[str], scratch: Path, env: Mapping[str, str]) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.guarded = Guarded(command, scratch, env, subprocess.PIPE, theirs.fileno())
        self._has_ended = False

    def is_running(self) -> bool:
        """Whether the newest run is."""
        return self.guarded.is_running() and not self._wait_for_end(0)

    def end_run(self, timeout_s: float) -> bool:
        """Kills the run and all that it started. True if they are gone in time, and another run can start."""
        self._send(_END)
        return self._wait_for_end(timeout_s) and self.guarded.is_running()

    def start_run(self) -> None:
        assert self._has_ended
        self._has_ended = False
        self._send(_START)

    def stop(self) -> None:
        self.guarded.stop()
        self._socket.close()

    def _send(self, order: bytes) -> None:
        with contextlib.suppress(ConnectionError):  # Its death shows in `is_running`.
            self._socket.send(order)

    def _wait_for_end(self, timeout_s: float) -> bool:
        self._socket.settimeout(timeout_s)
        with contextlib.suppress(BlockingIOError, TimeoutError, ConnectionError):
            self._has_ended = self._has_ended or self._socket.recv(1) == _ENDED
        return self._has_ended


def fork_each_run() -> None:
    """Returns only in a new child, once for each run. A run's processes and temporary files go before the next starts.

    Call it while the process has one thread, and has not touched CUDA.
    """
    owner, scratch = socket.socket(fileno=os.dup(0)), Path(os.environ["TMPDIR"])
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    lasting = set(scratch.iterdir())
    adopt_orphans()
    gc.freeze()  # A collection in a child would otherwise copy every page that it shares.
    sys.stdout.flush()
    while child := os.fork():
        while child not in reap() and not select.select([owner], [], [], _POLL_S)[0]:
            pass
        kill_descendants()
        for path in set(scratch.iterdir()) - lasting:
            _remove(path)
        if not _is_asked_again(owner):
            os._exit(0)  # Python would spend seconds on taking its modules apart.
    owner.close()
    die_with_parent()


def _is_asked_again(owner: socket.socket) -> bool:
    with contextlib.suppress(ConnectionError):
        owner.send(_ENDED)
        while order := owner.recv(1):
            if order == _START:
                return True
    return False


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()
