"""Runs a sweep's jobs as processes."""

import asyncio
import contextlib
import os
import socket
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from miles.cluster.guard import die_with_parent
from miles.cluster.signals import stop_signals
from miles.errors import Interrupted
from miles.shared_base.connection import SOCKET_VARIABLE
from miles.tracking.console import write

_LONGEST_LINE = 64 << 20
# A job imports from the working folder if the sweep does.
_TRAIN = [sys.executable, *["-P"] * (os.getcwd() not in sys.path), "-m", "miles", "train"]

# Around a job's process, by its name: its connection to a shared base, if there is one.
Serving = Callable[[str], AbstractAsyncContextManager[socket.socket | None]]


class Launcher:
    """The parent of a sweep's jobs, which die with it. It passes signals to them, and their lines to the terminal."""

    def __init__(self, at_once: int, serving: Serving = lambda _: contextlib.nullcontext()) -> None:
        self._places, self._serving = asyncio.Semaphore(at_once), serving
        self._running: set[asyncio.subprocess.Process] = set()
        self._is_stopping = False

    async def run(self, jobs: dict[str, list[str]]) -> dict[str, int]:
        loop, width = asyncio.get_running_loop(), max(map(len, jobs))
        numbers = stop_signals()
        for number in numbers:
            loop.add_signal_handler(number, self._pass_on, number)
        try:
            statuses = await asyncio.gather(
                *(self._run(name, name.ljust(width), words) for name, words in jobs.items())
            )
        finally:
            for number in numbers:
                loop.remove_signal_handler(number)
        return dict(zip(jobs, statuses, strict=True))

    def _pass_on(self, number: int) -> None:
        self._is_stopping = True
        for process in self._running:
            with contextlib.suppress(ProcessLookupError):
                process.send_signal(number)

    async def _run(self, name: str, label: str, words: list[str]) -> int:
        async with self._places, self._serving(name) as base:
            if self._is_stopping:
                return Interrupted.exit_status
            process = await asyncio.create_subprocess_exec(
                *_TRAIN,
                *words,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                pass_fds=[base.fileno()] if base else [],
                env=os.environ | ({SOCKET_VARIABLE: str(base.fileno())} if base else {}),
                limit=_LONGEST_LINE,
                start_new_session=True,  # Or a Ctrl-C would reach it twice.
                preexec_fn=die_with_parent,
            )
            self._running.add(process)
            assert process.stdout and process.stderr
            await asyncio.gather(_relay(process.stdout, label, False), _relay(process.stderr, label, True))
            status = await process.wait()
            self._running.remove(process)
        # A job that is signalled before it listens has nothing to save.
        return Interrupted.exit_status if self._is_stopping and -status in stop_signals() else status


async def _relay(lines: asyncio.StreamReader, label: str, is_error: bool) -> None:
    async for line in lines:
        write(f"{label} | {line.decode(errors='replace').rstrip()}\n", error=is_error)
