"""Runs a command so that nothing it starts can outlive the process that asked for it, even after SIGKILL.

The guard is a small process between the two. It adopts every orphan below it, and when its owner dies, the command
ends or it is told to stop, it kills exactly its own descendants and removes their scratch folder.
"""

import contextlib
import ctypes
import functools
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_POLL_S = 0.25
# These remove shared-memory files once their clients are dead, and then exit, so they get a moment to do that.
_JANITORS = ("rm -f --", "multiprocessing.resource_tracker", "miles.cluster.guard")
_JANITOR_S = 6.0
_STOP_S = 30.0
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


@contextlib.contextmanager
def outlasting_signals() -> Iterator[None]:
    """Processes started inside, and theirs, keep the stop signals blocked.

    systemd and some schedulers signal every process of a job, and the workers must live until the driver has saved.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Guarded:
    """A command that runs under a guard, as its owner sees it. `scratch` is the command's temporary folder."""

    def __init__(
        self,
        command: Sequence[str],
        scratch: Path,
        env: Mapping[str, str],
        output: IO[Any] | int,
        stdin: int = subprocess.DEVNULL,
    ) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "miles.cluster.guard", str(os.getpid()), str(scratch), *command],
            env={**env, "TMPDIR": str(scratch)},
            stdin=stdin,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # The terminal's Ctrl-C is for the driver alone.
        )

    def is_running(self) -> bool:
        return self.process.poll() is None

    def pids(self) -> list[int]:
        return [child.pid for child in psutil.Process(self.process.pid).children(recursive=True)]

    def stop(self) -> None:
        self.process.terminate()
        self.process.wait(_STOP_S)


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _prepare_child(blocked: Iterable[int]) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    die_with_parent()


def reap() -> dict[int, int]:
    """The exit codes of the children that have ended, by process id."""
    ended = {}
    with contextlib.suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def kill_descendants() -> None:
    patience = time.monotonic() + _JANITOR_S
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                command = " ".join(process.cmdline())
                if time.monotonic() > patience or not any(name in command for name in _JANITORS):
                    process.kill()
        time.sleep(0.02)
        reap()


def _guard(owner: int, scratch: str, command: list[str]) -> int:
    watched = {signal.SIGTERM, signal.SIGCHLD}
    # What was blocked at its start stays blocked, but for the owner's own request.
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    adopt_orphans()
    try:
        child = subprocess.Popen(command, preexec_fn=functools.partial(_prepare_child, blocked), process_group=0)
        while os.getppid() == owner:
            received = signal.sigtimedwait(watched, _POLL_S)
            if received and received.si_signo == signal.SIGTERM:
                if received.si_pid != owner and signal.SIGTERM in blocked:
                    continue
                break
            if (code := reap().get(child.pid)) is not None:
                return code if code >= 0 else 128 - code
        return 0
    finally:
        kill_descendants()
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(_guard(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
