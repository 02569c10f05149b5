"""A job's engines: started together, put to sleep for the trainer or lent to a pool, and replaced when they die."""

import asyncio
import functools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress

from miles.cluster.handle import gather
from miles.engine.client import EngineLost
from miles.engine.engine import Engine
from miles.engine.queue import EngineQueue
from miles.engine.router import Router
from miles.engine.updates import UpdateLock
from miles.errors import MilesError, WorkerUnreachable

log = logging.getLogger(__name__)

_WATCH_S = 1.0
_PROBES_PER_S = 8  # Of all engines together. One that has work shows its death at once, by its broken streams.

Restore = Callable[[Engine], Awaitable[None]]


async def _within(timeout_s: float, what: str, work: Restore, engine: Engine) -> None:
    """An engine that refuses, or is late, counts as lost."""
    try:
        async with asyncio.timeout(timeout_s):
            await work(engine)
    except TimeoutError:
        raise EngineLost(f"{engine.name} did not {what} within pool.timeout_s={timeout_s:g}.") from None
    except WorkerUnreachable:
        raise
    except MilesError as error:
        raise EngineLost(str(error)) from None


class EnginePool:
    """A job's engines. They die without notice, so whatever is done to them goes through `each`."""

    def __init__(self, engines: Sequence[Engine], max_restarts: int) -> None:
        self.engines = list(engines)
        self.router = Router(engines, lambda queue, error: self.lose(queue.engine, error))
        self.restarts = 0
        self.on_preempt: Callable[[int, str], None] = lambda index, url: None
        self.lent: set[Engine] = set()  # In a pool, those whose devices are not theirs now.
        self.updates = UpdateLock()
        # Around an engine's start. In a pool, it waits for the engine's devices.
        self.room: Callable[[Engine], AbstractAsyncContextManager[None]] = lambda engine: nullcontext()
        self._max_restarts = max_restarts
        self._lost: dict[Engine, asyncio.Queue[EngineLost]] = {engine: asyncio.Queue() for engine in engines}
        # Held by whoever is filling an engine's devices: the trainer, or the engine as it restarts.
        self._devices = {engine: asyncio.Lock() for engine in engines}
        self._keepers: list[asyncio.Task[None]] = []

    @property
    def alive(self) -> list[Engine]:
        """But for those whose devices are lent."""
        return [engine for engine in self.engines if engine.alive and engine not in self.lent]

    async def start(self, restore: Restore) -> None:
        """`restore` gives an engine the current weights, marks it alive, and opens it unless it is shared."""
        self._restore = restore
        await gather(map(self._launch, self.engines))
        self._keepers = [asyncio.create_task(self._keep(engine)) for engine in self.engines]

    async def stop(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        for engine in self.engines:
            engine.alive = False
        await gather(queue.cancel() for queue in self.router.queues)
        await gather(engine.stop(for_good=True) for engine in self.engines)

    async def each(self, engines: Iterable[Engine], work: Callable[[Engine], Awaitable[object]]) -> None:
        """Does something on those engines that are alive. One that dies meanwhile is replaced, and is no error."""

        async def guarded(engine: Engine) -> None:
            start = engine.starts
            try:
                await work(engine)
            except EngineLost as error:
                if engine.starts == start:
                    self.lose(engine, error)

        await gather(guarded(engine) for engine in engines if engine.alive)

    async def close(self, engines: Sequence[Engine]) -> None:
        """Closes admission and pauses. Requests keep their tokens, and go on at another engine or later."""

        async def close(engine: Engine) -> None:
            queue = self.router.queues[engine.index]
            self.router.set_open(queue, False)
            await queue.drain(engine.setup.timeout_s)
            await engine.pause()

        await self.each(engines, close)

    async def open(self, engines: Sequence[Engine]) -> None:
        """Opens admission, but only for an engine whose version is confirmed."""
        ready = [engine for engine in engines if engine.version is not None]
        await self.each(ready, lambda engine: engine.unpause())
        for engine in ready:  # In one turn of the event loop, so that the waiting requests are spread over them all.
            self.router.set_open(self.router.queues[engine.index], engine.alive)

    @asynccontextmanager
    async def asleep(self, *, cache: bool, weights: bool) -> AsyncIterator[None]:
        """The engines that share the trainer's devices make way. They stay asleep if the body is cancelled."""
        shared = [engine for engine in self.engines if engine.shared and engine not in self.lent]
        held = []
        try:
            for engine in shared:
                await self._devices[engine].acquire()
                held.append(self._devices[engine])
                if engine.alive:
                    self.on_preempt(engine.index, engine.client.url)
            await self.close(shared)
            if cache:
                await self.each(shared, lambda engine: engine.release(weights=weights))
            await gather(engine.stop() for engine in shared if not engine.alive)
            try:
                yield
            except Exception:
                with suppress(MilesError):  # The first error is the one to report.
                    await self._wake(shared)
                raise
            await self._wake(shared)
        finally:
            for lock in held:
                lock.release()

    async def lend(self, engine: Engine, timeout_s: float) -> None:
        """Empties an engine's devices. One that cannot show them empty in time is stopped, and replaced later."""

        async def empty(engine: Engine) -> None:
            self.on_preempt(engine.index, engine.client.url)
            await self.close([engine])
            await self.each([engine], lambda engine: engine.release(weights=True, to_lend=True))

        async with self.updates.held_off():
            await self.each([engine], functools.partial(_within, timeout_s, "sleep", empty))
            if not engine.alive:
                await self.router.queues[engine.index].cancel()
                await engine.stop()
            self.lent.add(engine)

    async def take_back(self, engines: Sequence[Engine], reload: Restore, timeout_s: float) -> None:
        """Wakes engines that were lent. `reload` gives one the current weights. One that fails is replaced."""

        async def fill(engine: Engine) -> None:
            await engine.resume()
            await reload(engine)

        async with self.updates.held_off():
            self.lent.difference_update(engines)
            await self.each(engines, functools.partial(_within, timeout_s, "wake", fill))
            await self.open(engines)
            self.router.spread()

    async def flush_caches(self) -> None:
        """Empties the prefix cache of each idle engine."""

        async def flush(queue: EngineQueue) -> None:
            with suppress(MilesError):  # It refuses if a request has come meanwhile.
                await queue.engine.client.control("/flush_cache?timeout=1")

        await gather(flush(queue) for queue in self.router.queues if queue.open and not queue.attempts)

    def lose(self, engine: Engine, error: EngineLost) -> None:
        if engine.alive:
            engine.alive, engine.version = False, None
            self.router.set_open(self.router.queues[engine.index], False)
            self._lost[engine].put_nowait(error)

    async def _launch(self, engine: Engine) -> None:
        async with self.room(engine):
            await engine.start()
            await self._restore(engine)
            if engine.shared:
                await self.open([engine])

    async def _wake(self, engines: Sequence[Engine]) -> None:
        await self.each(engines, lambda engine: engine.resume())
        await self.each([engine for engine in engines if engine.version is None], self._restore)
        await self.open(engines)

    async def _keep(self, engine: Engine) -> None:
        queue, failures = self.router.queues[engine.index], 0
        try:
            while True:
                error: EngineLost | None = await self._watch(queue)
                if queue.has_replied:
                    failures, queue.has_replied = 0, False
                while error:
                    failures += 1
                    if failures > self._max_restarts:
                        limit = f"engine.max_restarts={self._max_restarts}"
                        raise MilesError(f"{error}\nIt has used up {limit}. {engine.log_tail()}")
                    log.warning("%s Starting it again. Its log: %s", str(error).splitlines()[0], engine.log)
                    error = await self._replace(queue)
        except Exception as fatal:
            self.router.fail(fatal)

    async def _watch(self, queue: EngineQueue) -> EngineLost:
        """A slow reply is not death: only an exit is, or silence for engine.timeout_s."""
        engine = queue.engine
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(max(_WATCH_S, len(self.engines) / _PROBES_PER_S)):
                    return await self._lost[engine].get()
            if not await engine.is_running():
                self.lose(engine, EngineLost(f"{engine.name} has exited."))
            elif queue.attempts and time.monotonic() - queue.last_heard > engine.setup.timeout_s:
                self.lose(engine, EngineLost(f"{engine.name} had work and was silent for engine.timeout_s."))

    async def _replace(self, queue: EngineQueue) -> EngineLost | None:
        engine, began = queue.engine, time.monotonic()
        await queue.cancel()
        await engine.stop()
        async with self._devices[engine]:
            try:
                await self._launch(engine)
            except EngineLost as error:
                return error
        self.restarts += 1
        log.info("%s serves again, %.1f s after it was lost.", engine.name, time.monotonic() - began)
        return None
