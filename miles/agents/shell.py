"""Runs commands in a sandbox, and ends one that passes its deadline or a limit."""

import contextlib
import functools
import math
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import IO

from miles.agents.output import Output
from miles.agents.sandbox.base import Sandbox, SandboxFailure
from miles.agents.sandbox.limits import DISK, OPTIONS, Watch
from miles.agents.task import ROOT

MAX_OUTPUT_BYTES = 2**26
POLL_S = 0.05
_TERM_S = 5.0
_FILE_TOO_LARGE = 128 + signal.SIGXFSZ


@dataclass(frozen=True)
class Exit:
    """How a command in a sandbox ended.

    `cut` says why the command was ended, if it did not end by itself. The texts are the streams' last MiB.
    """

    status: int
    stdout: str
    stderr: str
    cut: str | None = None


class OverLimit(SandboxFailure):
    """The sandbox passed a limit during a command of ours. Once the agent has run, that is the agent's doing."""

    def __init__(self, ending: str) -> None:
        super().__init__(f"The sandbox has passed {OPTIONS[ending]}. Raise it.")
        self.ending = ending


class Shell:
    """One sandbox's commands. Each gets `env`, and `watch` holds it to the sandbox's limits."""

    def __init__(self, sandbox: Sandbox, max_disk_bytes: int) -> None:
        self._sandbox, self._max_disk_bytes = sandbox, max_disk_bytes
        self.env: dict[str, str] = {}
        self.watch = Watch()
        self.is_cancelled = False  # Another thread may set it.

    def raise_if_cancelled(self) -> None:
        if self.is_cancelled:
            raise SandboxFailure("The attempt was cancelled.")

    def must(self, command: Sequence[str], stdin: IO[bytes] | None = None) -> None:
        if (ended := self.run_ours(command, stdin)).status:
            raise SandboxFailure(f"The sandbox cannot run `{' '.join(command)[:50]}`: {ended.stderr[-2000:].strip()}")

    def run_ours(self, command: Sequence[str], stdin: IO[bytes] | None = None, user: str | None = ROOT) -> Exit:
        """A command of miles' own. What the agent has left in a container can starve it."""
        ended = self.run(command, {}, stdin, user)
        if ended.status and (ended := self.settled(ended)).cut in OPTIONS:
            raise OverLimit(ended.cut)
        return ended

    def settled(self, ended: Exit) -> Exit:
        """A command may have ended because it met one of the kernel's limits, or before it was measured."""
        if passed := self.watch.settle():
            self._sandbox.halt()
        elif ended.status == _FILE_TOO_LARGE:
            passed = DISK
        return replace(ended, cut=ended.cut or passed)

    def run(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        stdin: IO[bytes] | None = None,
        user: str | None = None,
        *,
        seconds: float = math.inf,
        until: threading.Event | None = None,
        sink: IO[bytes] | None = None,
    ) -> Exit:
        """It is ended after `seconds`, or once `until` is set. Its standard output goes to `sink`, if there is one."""
        if stdin:
            stdin.seek(0)
        streams = {"stdin": stdin or subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        deadline, cut = time.monotonic() + seconds, None
        most = self._max_disk_bytes if sink else MAX_OUTPUT_BYTES
        launch = functools.partial(self._sandbox.launch_as, user) if user else self._sandbox.launch
        with launch(command, self.env | dict(env), **streams) as process, Output(process, sink) as output:
            try:
                while process.poll() is None and not cut:
                    output.read(POLL_S)
                    self.raise_if_cancelled()
                    if time.monotonic() > deadline or (until and until.is_set()):
                        cut = "timeout"
                    elif output.total > most:
                        cut = "output_limit"
                    else:
                        cut = self.watch.poll()
            finally:
                if process.poll() is None or cut in OPTIONS:
                    self._end(process)
            # Not to their end: a server that the agent has left running may hold the pipes.
            while not cut and output.total <= most and output.read(0):
                pass
            return Exit(process.returncode, *output.texts(), cut)

    def _end(self, process: subprocess.Popen[bytes]) -> None:
        try:
            self._sandbox.halt()
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_TERM_S)
            process.kill()
            process.wait()
