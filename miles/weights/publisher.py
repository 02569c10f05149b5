"""Sends each version to the engines, and keeps it in the trainer's host memory for those that miss it."""

from collections import Counter
from collections.abc import Awaitable, Mapping, Sequence
from pathlib import Path
from typing import Any

from miles.cluster.base import Cluster
from miles.cluster.handle import gather
from miles.config.schema import WeightsConfig
from miles.engine.engine import Engine
from miles.engine.pool import EnginePool
from miles.trainer.group import Ranks
from miles.weights.buckets import Bucket
from miles.weights.delivery import Delivery
from miles.weights.host_copy import HostCopy
from miles.weights.sender import SendingWorker
from miles.weights.transports import SharedMemory, Transport, choose_restorer, choose_transport
from miles.weights.weight_set import WeightSet

_WAKES_IN_STOCK = 1000  # For each engine. After that many in one step, a wake waits for the trainer to answer.


class Publisher:
    """Brings every engine to the newest version of a weight set, each by its own transport."""

    def __init__(
        self,
        config: WeightsConfig,
        weights: WeightSet,
        buckets: Sequence[Bucket],
        cluster: Cluster,
        ranks: Ranks[SendingWorker],
        pool: EnginePool,
        folder: Path,
    ) -> None:
        placement, setting = cluster.placement, config.transport
        self.version: int | None = None
        self._weights, self._verify_every = weights, config.verify_every
        self._ranks, self._pool, self._lends = ranks, pool, cluster.pool is not None
        self._transports = {
            engine: choose_transport(setting, placement, engine.index)(engine, placement, ranks)
            for engine in pool.engines
        }
        self._restorers = {engine: choose_restorer(setting, placement, engine.index) for engine in pool.engines}
        self._host_copy = HostCopy(ranks, buckets, folder)
        self._frozen_checksums = Counter[str]()
        self._due_checksums: dict[str, int] | None = None

    async def publish(self, version: int) -> None:
        """Inside the bracket. Engines apart from the trainer serve again at once, and the others when they wake."""
        if not self._pool.engines:
            self.version = version
            return
        pool, every, transports = self._pool, self._verify_every, self._transports
        async with pool.updates.held():
            verify = bool(every) and (self.version is None or version % every == 0)
            if verify and self._weights.frozen and not self._frozen_checksums:
                for part in await self._ranks.all(SendingWorker.frozen_checksums):
                    self._frozen_checksums.update(part)
            self.version, engines = None, pool.alive
            self._host_copy.forget_folder()
            await pool.close(engines)
            await pool.each(engines, lambda engine: engine.resume(weights_only=True))
            await pool.each(engines, lambda engine: transports[engine].connect())
            deliveries = {engine: Delivery(engine, self._weights, version) for engine in engines}
            await self._stream(deliveries)
            await pool.each(engines, lambda engine: transports[engine].finish(deliveries[engine], self._host_copy))
            self._due_checksums = checksums = await self._checksums() if verify else None
            await pool.each(engines, lambda engine: deliveries[engine].confirm(checksums))
            self.version = version
            await pool.open([engine for engine in engines if not engine.shared])
            if self._lends:
                await self._prepare_for_wakes()
            else:
                self._host_copy.forget_folder()

    async def restore(self, engine: Engine) -> None:
        """Outside the bracket: loads the host copy into a fresh or woken engine."""
        async with self._pool.updates.held_off():
            if self.version is not None:
                await self._load(engine, await self._checksums() if self._verify_every else None)
            engine.alive = True
            await self._pool.open([] if engine.shared else [engine])  # Before the next publish can close it.

    async def reload(self, engine: Engine) -> None:
        """For an engine that was lent, while updates are held off. It is checked on the versions that others are."""
        await self._load(engine, self._due_checksums)

    async def _checksums(self) -> dict[str, int]:
        return {**self._frozen_checksums, **await self._host_copy.checksums()}

    async def _load(self, engine: Engine, checksums: dict[str, int] | None) -> None:
        if self.version is not None:
            delivery = Delivery(engine, self._weights, self.version)
            await self._restorers[engine].load_host_copy(delivery, self._host_copy)
            await delivery.confirm(checksums)

    async def _prepare_for_wakes(self) -> None:
        """In a pool an engine may be woken at any time, even while the trainer's ranks are too busy to answer."""
        mapping = [engine for engine, restorer in self._restorers.items() if restorer is SharedMemory]
        if len(mapping) < len(self._pool.engines):
            await self._host_copy.on_disk()
        else:
            self._host_copy.forget_folder()
        await self._host_copy.stock(_WAKES_IN_STOCK * sum(len(engine.devices) for engine in mapping))

    @property
    def _live(self) -> list[Transport]:
        return [self._transports[engine] for engine in self._pool.alive]

    async def _stream(self, deliveries: Mapping[Engine, Delivery]) -> None:
        """Gathers each bucket while the one before it is being sent."""
        handles = await self._stage(0)
        for index, bucket in enumerate(self._host_copy.buckets):
            steps: list[Awaitable[Any]] = [
                self._receive(deliveries, bucket, handles),
                self._send_and_stage_next(index, self._live),
            ]
            _, handles = await gather(steps)
            for engine, transport in self._transports.items():
                if not engine.alive:
                    await transport.disconnect()
        await self._ranks.all(SendingWorker.finish_sync)

    async def _receive(self, deliveries: Mapping[Engine, Delivery], bucket: Bucket, handles: list[str | None]) -> None:
        await self._pool.each(
            deliveries, lambda each: self._transports[each].receive(deliveries[each], bucket, handles)
        )

    async def _send_and_stage_next(self, index: int, transports: list[Transport]) -> list[str | None]:
        await gather(call for transport in transports for call in transport.send(index))
        return await self._stage(index + 1) if index + 1 < len(self._host_copy.buckets) else []

    async def _stage(self, index: int) -> list[str | None]:
        live = self._live
        senders = frozenset(rank for each in live for rank in each.senders)
        mapped = frozenset(rank for each in live if each.needs_handles for rank in each.senders)
        return await self._ranks.all(SendingWorker.stage, index, senders, mapped)
