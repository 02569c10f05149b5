"""Runs a sweep's jobs as processes.

They are forks of the sweep from before it loaded any plug-in. So they share the pages of its imports, which are most
of a driver's memory, and still each import their plug-ins under their own config.
"""

import asyncio
import contextlib
import gc
import json
import os
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from typing import NoReturn

import numpy as np

from miles.agents.host import allow_all_descriptors
from miles.cluster.guard import die_with_parent
from miles.cluster.signals import stop_signals
from miles.errors import Interrupted
from miles.launch.exits import exit_soon, exit_status
from miles.tracking.console import write

_LONGEST_LINE = 64 << 20
_LAST_LINES_S = 5.0

# What a job's process does, with its overrides and its connection to a shared base, if there is one.
Work = Callable[[list[str], socket.socket | None], object]
# Around a job's process, by its name. It gives that connection.
Serving = Callable[[str], AbstractAsyncContextManager[socket.socket | None]]


class _Fork:
    """A process that waits for its orders, and ends if none come. `others` are the forks before it."""

    def __init__(self, work: Work, others: Iterable["_Fork"]) -> None:
        self.orders, theirs = socket.socketpair()
        self.pid = os.fork()
        if not self.pid:
            for each in (self, *others):
                each.orders.close()
            _obey(theirs, work)
        theirs.close()

    def start(self, words: list[str], descriptors: list[int]) -> None:
        with self.orders, contextlib.suppress(ConnectionError):  # Its status will say that it was killed.
            socket.send_fds(self.orders, [b" "], descriptors)
            self.orders.sendall(json.dumps(words).encode())

    def wait(self) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def _obey(orders: socket.socket, work: Work) -> NoReturn:
    """A job ends by SystemExit, through its copy of the sweep's stack, so that its plug-ins' files are flushed."""
    die_with_parent()
    os.setsid()  # Or a Ctrl-C would reach it twice.
    if not (descriptors := socket.recv_fds(orders, 1, 3)[1]):
        os._exit(1)
    with orders, orders.makefile() as file:
        words = json.load(file)
    for target, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *descriptors[:2]]):
        os.dup2(descriptor, target)
        os.close(descriptor)
    base = socket.socket(fileno=descriptors[2]) if descriptors[2:] else None
    if base:
        base.set_inheritable(False)
    np.random.seed()  # Python reseeds its own generator in a fork, and NumPy does not.
    exit_soon(status := exit_status(lambda: work(words, base)))
    sys.exit(status)


@contextlib.contextmanager
def forking(names: Iterable[str], work: Work) -> Iterator["Launcher"]:
    """Enter it before any thread, event loop or log handler exists."""
    from transformers import AutoTokenizer  # noqa: F401  # The largest import by far.

    allow_all_descriptors()  # One for each job.
    gc.freeze()  # A collection would write to every page.
    sys.stdout.flush()
    forks: dict[str, _Fork] = {}
    try:
        for name in names:
            forks[name] = _Fork(work, forks.values())
        yield Launcher(forks)
    finally:
        for fork in forks.values():
            fork.orders.close()


class Launcher:
    """The parent of a sweep's jobs, which die with it. It passes signals to them, and their lines to the terminal."""

    def __init__(self, forks: dict[str, _Fork]) -> None:
        self._forks = forks
        self._running: set[_Fork] = set()
        self._is_stopping = False

    async def run(
        self, jobs: dict[str, list[str]], at_once: int, serving: Serving = lambda _: contextlib.nullcontext()
    ) -> dict[str, int]:
        loop, width, places = asyncio.get_running_loop(), max(map(len, jobs)), asyncio.Semaphore(at_once)

        async def run(name: str) -> int:
            async with places, serving(name) as base:
                return await self._run(self._forks[name], name.ljust(width), jobs[name], base)

        numbers = stop_signals()
        for number in numbers:
            loop.add_signal_handler(number, self._pass_on, number)
        try:
            statuses = await asyncio.gather(*map(run, jobs))
        finally:
            for number in numbers:
                loop.remove_signal_handler(number)
        return dict(zip(jobs, statuses, strict=True))

    def _pass_on(self, number: int) -> None:
        self._is_stopping = True
        for fork in self._running:
            with contextlib.suppress(ProcessLookupError):
                os.kill(fork.pid, number)

    async def _run(self, fork: _Fork, label: str, words: list[str], base: socket.socket | None) -> int:
        if self._is_stopping:
            return Interrupted.exit_status
        (output, their_output), (errors, their_errors) = os.pipe(), os.pipe()
        fork.start(words, [their_output, their_errors, *([base.fileno()] if base else [])])
        os.close(their_output)
        os.close(their_errors)
        if base:  # So that the sweep's end learns of the job's death.
            base.close()
        self._running.add(fork)
        relays = asyncio.gather(_relay(output, label, False), _relay(errors, label, True))
        waiter = ThreadPoolExecutor(1)  # The loop's own threads may be fewer than the jobs.
        status = await asyncio.wrap_future(waiter.submit(fork.wait))
        waiter.shutdown()
        self._running.remove(fork)
        with contextlib.suppress(TimeoutError):  # What the job has started may hold its output open.
            await asyncio.wait_for(relays, _LAST_LINES_S)
        # A job that is signalled before it listens has nothing to save.
        return Interrupted.exit_status if self._is_stopping and -status in stop_signals() else status


async def _relay(pipe: int, label: str, is_error: bool) -> None:
    lines = asyncio.StreamReader(_LONGEST_LINE)
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(lines), os.fdopen(pipe, "rb")
    )
    async for line in lines:
        write(f"{label} | {line.decode(errors='replace').rstrip()}\n", error=is_error)
