"""The trainer and the engines that a job works with."""

import abc
import functools
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext

from miles.cluster.base import Cluster
from miles.cluster.handle import gather
from miles.engine.queue import oldest_in_flight
from miles.engine.router import Generator
from miles.job.parts import announce_start, make_pool, spawn_depots, spawn_trainer, start_trainer
from miles.plan.memory import Offload
from miles.plan.plan import Plan
from miles.rundir.directory import RunDirectory
from miles.rundir.sample_file import Writers
from miles.sharing.lease import Lease, make_lease
from miles.tracking.stopwatch import Stopwatch
from miles.trainer.group import RankGroup, Ranks
from miles.weights.buckets import plan_buckets
from miles.weights.host_copy import HostCopy
from miles.weights.publisher import Publisher
from miles.weights.sender import SendingWorker
from miles.weights.transports import default_bucket_mib
from miles.weights.weight_set import WeightSet


class Workers(abc.ABC):
    """A job's trainer and engines, for one start of the job. They are its own, or a slot in those of a sweep."""

    ranks: RankGroup[SendingWorker]
    router: Generator
    lease: Lease
    depots: Writers = ()

    def __init__(self, plan: Plan, directory: RunDirectory) -> None:
        self.spec, self.stopwatch = plan.trainer_spec(directory.scratch), Stopwatch()
        self.jobs = max(1, plan.fit.adapter_slots)  # That wait while one of them saves.
        # Each takes an engine's index: with its URL as it makes way, and with whether it has requests of this job.
        self.on_preempt: Callable[[int, str], None] = lambda index, url: None
        self.on_work: Callable[[int, bool], None] = lambda index, is_busy: None

    @property
    @abc.abstractmethod
    def engine_restarts(self) -> int: ...

    @abc.abstractmethod
    async def start(self) -> None: ...

    @abc.abstractmethod
    async def stop(self) -> None: ...

    @abc.abstractmethod
    async def publish(self, version: int) -> int:
        """Inside the bracket. Gives the bytes that were sent."""

    @abc.abstractmethod
    async def flush_caches(self) -> None:
        """Later requests find nothing in the prefix cache, unless an engine is busy."""

    def engines_asleep(self, offload: Offload) -> AbstractAsyncContextManager[None]:
        """Inside the lease: those that are in the trainer's way."""
        return nullcontext()

    def is_out_of_the_way(self) -> bool:
        """Whether the engines on the trainer's devices have no request."""
        return True

    async def stop_engines(self) -> None:
        """The job will ask for no more tokens."""
        return


class OwnWorkers(Workers):
    """The workers that a job starts on a cluster, and stops."""

    ranks: Ranks[SendingWorker]

    def __init__(self, plan: Plan, directory: RunDirectory, cluster: Cluster) -> None:
        super().__init__(plan, directory)
        config, self._plan = plan.config, plan
        self.pool = pool = make_pool(plan, cluster, directory.logs)
        weights = WeightSet.of(plan.engine_spec.model, self.spec.dtype)
        mib = config.weights.bucket_mib or default_bucket_mib(
            config.weights.transport, self.spec.device, plan.placement
        )
        buckets = plan_buckets(weights, mib, len(plan.placement.trainer))
        make = functools.partial(SendingWorker, self.spec, buckets=buckets)
        self.ranks, self.router = spawn_trainer(plan, cluster, make, directory.logs), pool.router
        self.depots = spawn_depots(plan, cluster, pool.engines, directory.logs)
        self.host_copy = HostCopy(self.ranks, weights, buckets, directory.scratch)
        self.publisher = Publisher(config.weights, cluster, self.ranks, pool)
        self.lease = make_lease(cluster, pool, self.publisher.reload, self.stopwatch, config.pool.timeout_s)
        pool.on_preempt = lambda index, url: self.on_preempt(index, url)
        for index, queue in enumerate(pool.router.queues):
            queue.on_work = functools.partial(lambda index, is_busy: self.on_work(index, is_busy), index)

    @property
    def engine_restarts(self) -> int:
        return self.pool.restarts

    async def start(self) -> None:
        announce_start(self._plan.placement)
        await gather([self._start_trainer(), self._start_engines()])

    async def stop(self) -> None:
        await gather([self.pool.stop(), self.ranks.stop()])
        await gather(depot.stop() for depot in self.depots)

    async def publish(self, version: int) -> int:
        sent = await self.publisher.publish(self.host_copy, version, step=version)
        oldest = oldest_in_flight(self.pool.router.queues)
        await gather(depot.tidy(oldest) for depot in self.depots)
        return sent

    async def flush_caches(self) -> None:
        await self.pool.flush_caches()

    def engines_asleep(self, offload: Offload) -> AbstractAsyncContextManager[None]:
        return self.pool.asleep(cache=offload.cache, weights=offload.engine_weights)

    def is_out_of_the_way(self) -> bool:
        return not any(queue.attempts for queue in self.pool.router.queues if queue.engine.shared)

    async def stop_engines(self) -> None:
        await self.pool.stop()

    async def _start_engines(self) -> None:
        await gather(depot.start() for depot in self.depots)
        await self.pool.start(self.publisher.restore)

    async def _start_trainer(self) -> None:
        await start_trainer(self.ranks, self.spec.scratch)
        if self.pool.engines:
            await self.ranks.all(SendingWorker.prepare_host_copy)
