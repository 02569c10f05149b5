"""Runs a worker on a thread of this process, for tests and debuggers."""

import asyncio
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from miles.cluster.handle import W, WorkerHandle
from miles.errors import MilesError, WorkerError, WorkerUnreachable
from miles.secrecy import masked


def guarded(name: str, work: Callable[[], Any]) -> Any:
    """Runs a worker's code, and turns what it raises into an error that can cross a process boundary."""
    try:
        return work()
    except MilesError:
        raise
    except Exception:
        raise WorkerError(f"{name} failed:\n{masked(traceback.format_exc().rstrip())}") from None


class InProcessHandle(WorkerHandle[W]):
    """A handle to a worker on a thread of this process."""

    def __init__(self, name: str, deadline_s: float, create: Callable[[], W]) -> None:
        super().__init__(name, deadline_s)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=name)
        self._worker = self._thread.submit(guarded, name, create)
        self._dead = False

    async def probe_is_dead(self) -> bool:
        return self._dead

    async def kill(self) -> None:
        """A thread cannot be killed, so the worker's `close` runs once its current call has returned."""
        if not self._dead:
            self._dead = True
            await asyncio.wrap_future(self._thread.submit(self._close))
            self._thread.shutdown()

    def _close(self) -> None:
        if not self._worker.exception() and hasattr(self._worker.result(), "close"):
            self._worker.result().close()

    async def _invoke(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._dead:
            raise WorkerUnreachable(f"{self.name} is dead.")
        done = self._thread.submit(guarded, self.name, lambda: getattr(self._worker.result(), method)(*args, **kwargs))
        return await asyncio.wrap_future(done)

    async def _ready(self) -> None:
        await asyncio.shield(asyncio.wrap_future(self._worker))
