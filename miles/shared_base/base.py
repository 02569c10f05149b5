"""One set of shared workers, from its start until the sweep ends or the trainer is lost."""

import asyncio
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from miles.cluster.base import Cluster
from miles.cluster.handle import R, gather
from miles.engine.request import Request
from miles.engine.slots import Slot
from miles.errors import MilesError
from miles.job.parts import announce_start, make_pool, spawn_trainer, start_trainer
from miles.plan.plan import Plan
from miles.shared_base.ranks import SharedWorker, SlotRanks
from miles.shared_base.turns import Turns
from miles.trainer import TrainerSpec
from miles.trainer.group import Ranks, TrainerLost
from miles.weights.buckets import plan_buckets
from miles.weights.host_copy import HostCopy
from miles.weights.publisher import Publisher
from miles.weights.sender import SendingWorker
from miles.weights.weight_set import WeightSet

log = logging.getLogger(__name__)

_UNWIND_S = 30.0  # After an error on one rank, the others may be stuck in a collective.


class Base:
    """The trainer, the engines, and the jobs' adapters in them. `notify` sends to every job.

    Once `ended` has its error, so has every call. If that is `TrainerLost`, a new start may succeed.
    """

    def __init__(self, plan: Plan, cluster: Cluster, logs: Path, scratch: Path, notify: Callable[..., None]) -> None:
        self._plan, self._scratch, self._notify = plan, scratch, notify
        self.pool = pool = make_pool(plan, cluster, logs)
        make = functools.partial(SharedWorker, plan.trainer_spec(scratch))
        self._ranks: Ranks[Any] = spawn_trainer(plan, cluster, make, logs)
        self._publisher = Publisher(plan.config.weights, cluster, self._ranks, pool)
        self.turns = Turns(self._bracket, lambda: self._requests > 0 and any(each.shared for each in pool.engines))
        self.started: asyncio.Future[None] = asyncio.Future()
        self.ended: asyncio.Future[MilesError] = asyncio.Future()
        self._copies: dict[Slot, HostCopy] = {}
        self._version = self._requests = 0
        self._told: tuple[float, int] | None = None
        pool.router.on_change, pool.on_preempt = self._tell, functools.partial(notify, "preempt")
        self._life = asyncio.create_task(self._live())

    async def stop(self) -> None:
        self._life.cancel()
        await asyncio.wait([self._life])
        await gather([self.pool.stop(), self._ranks.stop()])

    async def unless_ended(self, work: Awaitable[R]) -> R:
        task = asyncio.ensure_future(work)
        try:
            either: list[asyncio.Future[Any]] = [task, self.ended]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if self.ended.done():
                raise self.ended.result()
            return task.result()
        except TrainerLost as error:
            self._end(error)
            raise
        finally:
            if not task.cancel() and not task.cancelled():
                task.exception()  # Or asyncio would log it.

    async def admit(self, slot: Slot, spec: TrainerSpec) -> None:
        weights = WeightSet.of(spec.model, spec.dtype, slot.index)
        buckets = plan_buckets(weights, self._plan.config.weights.bucket_mib, len(self._ranks))
        self._copies[slot] = HostCopy(self.ranks_of(slot), weights, buckets, self._scratch)
        self._share_time()
        await self._ranks.all(SharedWorker.admit, slot.index, spec, buckets)
        if self.pool.engines:
            await self.ranks_of(slot).all(SendingWorker.prepare_host_copy)

    async def dismiss(self, slot: Slot) -> None:
        await self._publisher.withdraw(self._copies.pop(slot))
        self._share_time()
        await self._ranks.all(SharedWorker.dismiss, slot.index)

    def ranks_of(self, slot: Slot) -> SlotRanks:
        return SlotRanks(self._ranks, slot.index)

    async def generate(self, request: Request) -> None:
        self._requests += 1
        try:
            await self.pool.router.generate(request)
        finally:
            self._requests -= 1
            self.turns.changed()

    async def publish(self, slot: Slot, version: int) -> int:
        self._version += 1
        slot.add_version(version, since=self._version)
        try:
            return await self._publisher.publish(self._copies[slot], self._version, step=version)
        except Exception as error:  # It has left the engines without a version.
            self._end(TrainerLost(f"A sync to the shared engines failed: {error}"))
            raise

    async def survives_error(self) -> bool:
        """Whether the trainer still answers, after an error in a job's turn."""
        try:
            await self.unless_ended(asyncio.wait_for(self._ranks.all(SharedWorker.is_untouched), _UNWIND_S))
        except TimeoutError:
            self._end(TrainerLost("After an error in another job, the shared trainer no longer answers."))
        return not self.ended.done()

    async def _live(self) -> None:
        try:
            announce_start(self._plan.placement)
            await gather([self._start_trainer(), self.pool.start(self._publisher.restore)])
            if self._plan.memory.offload.trainer:
                async with self._bracket():
                    await self._ranks.all(SharedWorker.load_base)
            self.started.set_result(None)
            await self.turns.serve()
        except MilesError as error:
            self._end(error)
        except Exception as error:
            log.exception("The shared workers failed.")
            self._end(MilesError(f"The shared workers failed: {error!r}"))

    async def _start_trainer(self) -> None:
        await start_trainer(self._ranks, self._scratch)
        if not self._plan.memory.offload.trainer:  # There is room for it beside the engines.
            await self._ranks.all(SharedWorker.onload)
            await self._ranks.all(SharedWorker.load_base)

    @asynccontextmanager
    async def _bracket(self) -> AsyncIterator[None]:
        offload = self._plan.memory.offload
        async with self.pool.asleep(cache=offload.cache, weights=False):
            try:
                await self._ranks.all(SharedWorker.onload)
                yield
                await self._ranks.all(SharedWorker.offload, offload.trainer)
            except MilesError:
                await self.pool.stop()  # The trainer may still fill the devices.
                raise

    def _end(self, error: MilesError) -> None:
        if not self.ended.done():
            self.ended.set_result(error)
            self.pool.router.fail(error)
            self._life.cancel()

    def _share_time(self) -> None:
        """A job's deadlines run as much slower as there are jobs."""
        self._told = None
        self.pool.router.set_share(1 / max(1, len(self._copies)))
        self._tell()

    def _tell(self) -> None:
        if (state := (self.pool.router.clock.rate, self.pool.restarts)) != self._told:
            self._told = state
            self._notify("engines", *state)
