"""The one way to call a worker, whichever backend runs it."""

import abc
import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from miles.errors import WorkerUnreachable

W = TypeVar("W")
R = TypeVar("R")
P = ParamSpec("P")


class WorkerHandle(abc.ABC, Generic[W]):
    """The driver's handle to one worker. Calls run one at a time, in order.

    They raise `WorkerError`, with the worker's traceback, if the method raised (a `MilesError` keeps its type),
    and `WorkerUnreachable` if the worker died or missed the deadline.
    """

    def __init__(self, name: str, deadline_s: float) -> None:
        self.name = name
        self.deadline_s = deadline_s

    async def call(self, method: Callable[Concatenate[W, P], R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await self._within(method.__name__, self._invoke(method.__name__, args, kwargs))

    def stored(self, value: R) -> R:
        """What to give in place of a large positional argument, so that many workers' calls share one copy of it."""
        return value

    async def wait_ready(self) -> None:
        """Returns once the worker object has been constructed."""
        await self._within("its start", self._ready())

    async def note_processes(self) -> None:
        """Call it before the worker takes a device's memory, and after it starts other processes that do."""
        return

    @abc.abstractmethod
    async def probe_is_dead(self) -> bool:
        """True only if the worker is known to be gone. A busy or slow one is not dead."""

    @abc.abstractmethod
    async def kill(self) -> None:
        """Ends the worker, whatever it is doing."""

    @abc.abstractmethod
    async def _invoke(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    @abc.abstractmethod
    async def _ready(self) -> None: ...

    async def _within(self, what: str, work: Awaitable[R]) -> R:
        try:
            return await asyncio.wait_for(work, self.deadline_s)
        except TimeoutError:
            raise WorkerUnreachable(
                f"{self.name} did not finish {what} in {self.deadline_s:g} s. If it is only slow, raise run.timeout_s."
            ) from None


async def gather(awaitables: Iterable[Awaitable[R]]) -> list[R]:
    """Results in order. The first failure cancels and awaits its siblings, then rises as it is."""
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
