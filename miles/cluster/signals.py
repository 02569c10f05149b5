"""Signals. The first asks for a checkpoint and an exit, and a second Ctrl-C for an exit at once."""

import asyncio
import contextlib
import logging
import signal
import subprocess
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from miles.cluster.guard import STOP_SIGNALS
from miles.errors import Interrupted, MilesError

log = logging.getLogger(__name__)

R = TypeVar("R")


def stop_signals() -> list[signal.Signals]:
    """nohup ignores SIGHUP, and that stays so."""
    hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [number for number in STOP_SIGNALS if hangs_up or number != signal.SIGHUP]


def run_to_end(work: Coroutine[Any, Any, R]) -> R:
    """`asyncio.run`, but Ctrl-C also ends code that does not await, and a plug-in's stuck thread is not waited for."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    try:
        if asyncio._get_running_loop() is None:
            return loop.run_until_complete(task)
        with ThreadPoolExecutor(1) as thread:  # A notebook runs a loop of its own.
            try:
                return thread.submit(loop.run_until_complete, task).result()
            except KeyboardInterrupt:
                loop.call_soon_threadsafe(task.cancel)
                raise
    except KeyboardInterrupt:
        if not task.done():
            task.cancel()
            loop.run_until_complete(asyncio.wait([task]))
        raise
    finally:
        loop.close()


@contextlib.contextmanager
def _canary(on_death: Callable[[], None]) -> Iterator[None]:
    """A process that does nothing, and dies of any stop signal but the terminal's Ctrl-C."""
    loop = asyncio.get_running_loop()
    with subprocess.Popen(["sh", "-c", "trap '' INT; read _"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as canary:
        output = canary.stdout
        assert output

        def notice() -> None:
            loop.remove_reader(output)
            on_death()

        loop.add_reader(output, notice)
        try:
            yield
        finally:
            loop.remove_reader(output)
            canary.kill()  # A plug-in's fork may hold its input open.


class Stop:
    """A signal's request to stop.

    One that has reached other processes too has ended rewards' and agents' programs, whose results would be wrong.
    So there is no grace period then, and `reached_others` is set.
    """

    def __init__(self, grace_s: float) -> None:
        self.signal: str | None = None
        self.reached_others = asyncio.Event()
        self._grace_s, self._is_canary_dead = grace_s, False
        self._deadline: float | None = None
        self._waits: dict[asyncio.Timeout, bool] = {}
        self._is_forced = False
        self._interrupts = 0

    def check(self) -> None:
        if self.signal:
            raise Interrupted(f"Stopped by {self.signal}.")

    async def within_grace(self, work: Awaitable[R], *, at_once: bool = False) -> R:
        """Gives up on work that a resume can repeat, once the grace period is over."""
        deadline = asyncio.get_running_loop().time() if at_once and self.signal else self._deadline
        try:
            async with asyncio.timeout_at(deadline) as wait:
                self._waits[wait] = at_once
                return await work
        except TimeoutError:
            if wait.expired():
                self.check()
            raise
        finally:
            del self._waits[wait]

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task

        def handle(number: int, _: Any) -> None:
            self._interrupts += number == signal.SIGINT
            if self._interrupts > 1 and self.signal is None:
                raise KeyboardInterrupt  # The first has not been seen to, so a plug-in blocks the loop.
            loop.call_soon_threadsafe(self._on_signal, signal.Signals(number), task)

        is_main = threading.current_thread() is threading.main_thread()
        numbers = stop_signals() if is_main else []
        before = {number: signal.signal(number, handle) for number in numbers}
        try:
            with _canary(self._on_canary_death):
                yield
        except asyncio.CancelledError:
            if self._is_forced:
                raise MilesError("Stopped at once by a second Ctrl-C, without a new checkpoint.") from None
            raise
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _on_signal(self, number: signal.Signals, task: asyncio.Task[Any]) -> None:
        if self.signal:
            if number == signal.SIGINT and not self._is_forced:
                self._is_forced = True
                task.cancel()
            return
        now = asyncio.get_running_loop().time()
        self.signal, self._deadline = number.name, now + self._grace_s
        log.info(
            "%s: saving and stopping.%s",
            number.name,
            " Press Ctrl-C again to stop at once." * (number == signal.SIGINT),
        )
        self._shorten_waits()

    def _on_canary_death(self) -> None:
        self._is_canary_dead = True
        if self.signal:
            self._shorten_waits()

    def _shorten_waits(self) -> None:
        now = asyncio.get_running_loop().time()
        if self._is_canary_dead:
            self._deadline = now
            self.reached_others.set()
        for wait, at_once in self._waits.items():
            if not wait.expired():
                wait.reschedule(now if at_once else self._deadline)
