"""Calls between event loops.

slime's plug-ins have a loop of their own, as they do there. One that blocks it then stops neither the driver, with its
deadlines and signals, nor the `/generate` route that it may be waiting for.
"""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, TypeVar

R = TypeVar("R")

_CLEAN_UP_S = 10.0


@dataclass
class _Call:
    """A coroutine that is sent to another loop, and the future through which its caller hears of its end."""

    coroutine: Coroutine[Any, Any, Any]
    ended: asyncio.Future[asyncio.Task[Any]]
    task: asyncio.Task[Any] | None = None

    def start(self) -> None:
        self.task = asyncio.create_task(self.coroutine)
        self.task.add_done_callback(functools.partial(_soon, self.ended.get_loop(), self.ended.set_result))

    def cancel(self) -> None:
        assert self.task
        self.task.cancel()


class Loop:
    """An event loop, as other threads use it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._unsent: dict[asyncio.AbstractEventLoop, list[_Call]] = {}

    @classmethod
    def on_new_thread(cls, name: str) -> "Loop":
        loop = asyncio.new_event_loop()

        def serve() -> None:
            while True:
                with contextlib.suppress(SystemExit):  # It also reaches whoever waits for that task.
                    loop.run_forever()

        threading.Thread(target=serve, name=name, daemon=True).start()
        return cls(loop)

    async def call(self, coroutine: Coroutine[Any, Any, R]) -> R:
        """Calls made in one turn of a loop start in one turn of this one, so a step's requests stay one batch."""
        here = asyncio.get_running_loop()
        if here is self.loop:
            return await coroutine
        if here not in self._unsent:
            here.call_soon(self._send, here)
        self._unsent.setdefault(here, []).append(call := _Call(coroutine, here.create_future()))
        try:
            task = await asyncio.shield(call.ended)
        except asyncio.CancelledError:
            here.call_soon(_soon, self.loop, call.cancel)
            await asyncio.wait([call.ended], timeout=_CLEAN_UP_S)
            raise
        return task.result()

    def wait_for(self, coroutine: Coroutine[Any, Any, R]) -> R:
        if asyncio._get_running_loop() is self.loop:
            coroutine.close()
            raise RuntimeError("This call would wait for the event loop that it blocks. Use `await`.")
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def invoke(self, function: Callable[..., R], *args: Any, **kwargs: Any) -> R:
        """Calls a plain function on the loop's thread, and waits."""

        async def call() -> R:
            return function(*args, **kwargs)

        return self.wait_for(call())

    def _send(self, source: asyncio.AbstractEventLoop) -> None:
        def start(calls: list[_Call]) -> None:
            for call in calls:
                call.start()

        _soon(self.loop, start, self._unsent.pop(source))


@functools.cache
def plugin_loop() -> Loop:
    return Loop.on_new_thread("slime-plug-ins")


async def in_thread(function: Callable[[], R]) -> R:
    """Unlike `asyncio.to_thread`, a call that is still running does not keep the process alive."""
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def run() -> None:
        try:
            _soon(loop, ended.set_result, (function(), None))
        except BaseException as error:
            _soon(loop, ended.set_result, (None, error))

    threading.Thread(target=run, daemon=True).start()
    result, error = await asyncio.shield(ended)
    if error:
        raise error
    return result


def _soon(loop: asyncio.AbstractEventLoop, function: Callable[..., Any], *args: Any) -> None:
    with contextlib.suppress(RuntimeError):  # The run has ended, and its loop is closed.
        loop.call_soon_threadsafe(function, *args)
