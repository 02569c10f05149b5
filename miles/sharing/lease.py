"""How a job comes by its devices: it simply has them, or it asks a pool and lends them back."""

import asyncio
import functools
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager

from miles.cluster.base import Cluster
from miles.cluster.link import Link, Message
from miles.engine.engine import Engine
from miles.engine.pool import EnginePool, Restore
from miles.rollout.hooks import RolloutHooks
from miles.sharing.state import TRAINER, Priority
from miles.tracking.stopwatch import Stopwatch

_REPORT_S = 0.02


class Lease(RolloutHooks):
    """A job's right to its devices. This one is of a job that is alone: every device is its own, all the time."""

    @asynccontextmanager
    async def kept(self) -> AsyncIterator[None]:
        """Around the life of the job's workers."""
        yield

    @asynccontextmanager
    async def training(self) -> AsyncIterator[None]:
        """Inside, the trainer's devices are the job's. Leave them empty."""
        yield

    @contextmanager
    def generating(self, *, evaluation: bool = False) -> Iterator[None]:
        """Around the loop's wait for samples."""
        yield


class PoolLease(Lease):
    """A lease from a pool: it carries out the pool's orders, and reports how much work there is.

    `reload` gives a woken engine its weights.
    """

    def __init__(self, link: Link, pool: EnginePool, reload: Restore, stopwatch: Stopwatch, timeout_s: float) -> None:
        self._link, self._pool, self._reload, self._stopwatch = link, pool, reload, stopwatch
        self._timeout_s = timeout_s
        self._term = secrets.token_hex(8)  # Orders for the workers of an earlier start may still be on their way.
        self._claims: dict[int, asyncio.Future[None]] = {}
        self._failure: Exception | None = None
        self._held: set[Engine] = set()  # For generation.
        self._awake: set[Engine] = set()
        self._turns: dict[Engine, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self._activity, self._has_loaded = "starting", False
        self._is_training = False
        self._step = self._wanted = self._completed = 0
        self._sleep_s = self._wake_s = 0.0
        self._timed_as: str | None = None
        self._timing = ExitStack()
        pool.room, pool.router.on_change = self._room, self._changed.set
        pool.lent.update(pool.engines)

    @asynccontextmanager
    async def kept(self) -> AsyncIterator[None]:
        self._link.listener = self._obey
        self._pool.router.set_on_call(True)
        self._link.send("begin", term=self._term)
        reporter = asyncio.create_task(self._report())
        try:
            yield
        finally:
            self._link.listener = None
            for task in (tasks := {reporter, *self._turns.values()}):
                task.cancel()
            await asyncio.wait(tasks)

    @asynccontextmanager
    async def training(self) -> AsyncIterator[None]:
        """After an error the trainer may still fill its devices, so the job keeps them until its workers are gone."""
        router = self._pool.router
        router.set_on_call(not all(engine.shared for engine in self._pool.engines))
        with self._stopwatch.phase("wait"), self._doing("waiting to train" if self._has_loaded else "waiting to load"):
            if not self._is_training:  # The save after an error has them still.
                await self._claim(TRAINER, Priority.TRAIN if self._has_loaded else Priority.START)
        self._is_training = True
        with self._doing("training" if self._has_loaded else "loading"):
            yield
        self._release(TRAINER)
        self._is_training = False
        self._activity, self._has_loaded = "between steps", True
        router.set_on_call(True)

    @contextmanager
    def generating(self, *, evaluation: bool = False) -> Iterator[None]:
        with self._doing("evaluating" if evaluation else "generating"):
            yield

    def begin_progress_batch(self, target_weight_version: int, step_target_groups: int, initial_completed: int) -> None:
        self._step, self._wanted, self._completed = target_weight_version + 1, step_target_groups, initial_completed
        self._changed.set()

    def bump_completed(self, *, target_weight_version: int) -> None:
        self._completed += 1
        self._changed.set()

    def end_progress_batch(self) -> None:
        self._completed = self._wanted
        self._changed.set()

    @asynccontextmanager
    async def _room(self, engine: Engine) -> AsyncIterator[None]:
        """An engine starts with its devices to itself, and then stays on them until someone else needs them."""
        await asyncio.wait([self._in_turn([engine], functools.partial(self._lend, engine))])
        await self._claim(engine.index, Priority.START)
        self._pool.lent.remove(engine)
        try:
            yield
        except BaseException:
            await engine.stop()
            self._pool.lent.add(engine)
            self._release(engine.index)
            raise
        self._held.add(engine)
        self._awake.add(engine)
        self._link.send("started", index=engine.index)
        self._changed.set()

    async def _claim(self, index: int, priority: Priority) -> None:
        """It has no deadline of its own: whoever is ahead has one, and so has the link to the pool."""
        if self._failure:
            raise self._failure
        self._claims[index] = asyncio.get_running_loop().create_future()
        self._link.send("ask", index=index, priority=priority)
        await self._claims[index]

    def _release(self, index: int, is_running: bool = False) -> None:
        self._link.send("release", index=index, is_running=is_running)

    def _obey(self, orders: Message) -> None:
        if orders["term"] != self._term:
            return
        engines = self._pool.engines
        for index in orders["granted"]:
            if (claim := self._claims.pop(index)).done():
                self._release(index)
            else:
                claim.set_result(None)
        for index in orders["sleep"]:
            self._in_turn([engines[index]], functools.partial(self._lend, engines[index]))
        if waking := [engines[index] for index in orders["wake"]]:
            self._in_turn(waking, functools.partial(self._take_back, waking))

    def _in_turn(self, engines: Sequence[Engine], work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        """An engine does one thing at a time, in the order that it was told to."""
        earlier = {self._turns[engine] for engine in engines if engine in self._turns}

        async def run() -> None:
            try:
                await asyncio.gather(*earlier)
                await work()
            except Exception as error:
                self._fail(error)
            self._changed.set()

        task = asyncio.create_task(run())
        self._turns |= dict.fromkeys(engines, task)
        return task

    def _fail(self, error: Exception) -> None:
        """Reaches the loop, whether it waits for a batch or for devices."""
        self._failure = self._failure or error
        self._pool.router.fail(error)
        for claim in self._claims.values():
            if not claim.done():
                claim.set_exception(error)

    async def _lend(self, engine: Engine) -> None:
        if engine in self._held:
            began = time.monotonic()
            self._awake.discard(engine)
            self._retime()
            await self._pool.lend(engine, self._timeout_s)
            self._held.remove(engine)
            self._release(engine.index, is_running=engine.alive)
            self._retime()
            if engine.alive:
                self._sleep_s = _smoothed(self._sleep_s, time.monotonic() - began)

    async def _take_back(self, engines: Sequence[Engine]) -> None:
        began, living = time.monotonic(), [engine for engine in engines if engine.alive]
        for engine in set(engines) - set(living):
            self._release(engine.index)
        self._held.update(living)
        self._retime()
        self._changed.set()
        await self._pool.take_back(living, self._reload, self._timeout_s)
        self._awake.update(living)
        self._retime()
        if living and all(engine.alive for engine in living):
            self._wake_s = _smoothed(self._wake_s, time.monotonic() - began)

    async def _report(self) -> None:
        router = self._pool.router
        while True:
            self._changed.clear()
            active, phase = router.active_groups(), self._activity
            router.set_share(len(self._awake) / max(1, min(active, len(router.queues))))
            self._retime()
            if phase in ("generating", "evaluating") and (self._is_stalled or not active):
                phase = "waiting for an engine" if active else "waiting on tools or rewards"
            idle = [
                each.index for each in self._awake if not (router.queues[each.index].attempts or router.has_waiting)
            ]
            self._link.send(
                "report",
                active=active,
                idle=idle,
                switch_s=self._sleep_s + self._wake_s,
                progress={"phase": phase, "step": self._step, "completed": self._completed, "wanted": self._wanted},
            )
            await asyncio.sleep(_REPORT_S)
            await self._changed.wait()

    @contextmanager
    def _doing(self, activity: str) -> Iterator[None]:
        before, self._activity = self._activity, activity
        self._changed.set()
        try:
            yield
        finally:
            self._time_as(None)
            self._activity = before
            self._changed.set()

    @property
    def _is_stalled(self) -> bool:
        return self._pool.router.has_waiting and not any(queue.open for queue in self._pool.router.queues)

    def _retime(self) -> None:
        """Tells waiting for others from the job's own switching. Only while the loop waits, so that phases nest."""
        is_switching = len(self._held) > len(self._awake)
        if self._activity == "generating":
            self._time_as(("switch" if is_switching else "wait") if self._is_stalled else None)
        elif self._activity == "waiting to train":
            self._time_as("switch" if is_switching else None)

    def _time_as(self, phase: str | None) -> None:
        if phase != self._timed_as:
            self._timing.close()
            self._timed_as = phase
            if phase:
                self._timing.enter_context(self._stopwatch.phase(phase))


def make_lease(cluster: Cluster, pool: EnginePool, reload: Restore, stopwatch: Stopwatch, timeout_s: float) -> Lease:
    return PoolLease(cluster.pool, pool, reload, stopwatch, timeout_s) if cluster.pool else Lease()


def _smoothed(before: float, seconds: float) -> float:
    """One slow switch must not make the next stays long."""
    return min(seconds, 1.5 * before) if before else seconds
