"""Sends each version to the engines, and keeps it in the trainer's host memory for those that miss it."""

import functools
import secrets
from collections.abc import Awaitable, Sequence
from pathlib import Path
from typing import Any

from miles.cluster.base import Cluster
from miles.cluster.handle import gather
from miles.config.schema import WeightsConfig
from miles.devices.host import collective_backend
from miles.engine.client import EngineLost
from miles.engine.engine import Engine
from miles.engine.pool import EnginePool
from miles.models import ModelSpec
from miles.trainer.group import Ranks
from miles.weights.buckets import Bucket
from miles.weights.host_copy import HostCopy
from miles.weights.receiver import Update
from miles.weights.routes import Transport, plan_feeds, reaches_host_copy
from miles.weights.sender import SendingWorker

_CONNECT_S = 300.0
_WAKES_IN_STOCK = 1000  # For each engine. After that many in one step, a wake waits for the trainer to answer.


class Publisher:
    def __init__(
        self,
        config: WeightsConfig,
        model: ModelSpec,
        buckets: Sequence[Bucket],
        cluster: Cluster,
        ranks: Ranks[SendingWorker],
        pool: EnginePool,
        folder: Path,
    ) -> None:
        placement = cluster.placement
        self.version: int | None = None
        self._config, self._model, self._buckets, self._placement = config, model, buckets, placement
        self._ranks, self._pool, self._lends = ranks, pool, cluster.pool is not None
        self._feeds = dict(zip(pool.engines, plan_feeds(placement, config.transport), strict=True))
        self._groups: dict[Engine, tuple[str, int]] = {}  # Its name, and which start of the engine joined it.
        self._host_copy = HostCopy(ranks, folder)
        self._due_checksums: dict[str, int] | None = None

    async def publish(self, version: int) -> None:
        """Inside the bracket. Engines apart from the trainer serve again at once, and the others when they wake."""
        if not self._pool.engines:
            self.version = version
            return
        pool, every = self._pool, self._config.verify_every
        async with pool.updates.held():
            verify = bool(every) and (self.version is None or version % every == 0)
            self.version, engines = None, pool.alive
            self._host_copy.forget_folder()
            await pool.close(engines)
            await pool.each(engines, lambda engine: engine.resume(weights_only=True))
            await pool.each(self._fed_by(Transport.BROADCAST), self._connect)
            updates = {engine: Update(engine, self._model, version) for engine in engines}
            await self._stream(updates)
            if by_disk := self._fed_by(Transport.DISK):
                folder = await self._host_copy.on_disk()
                await pool.each(by_disk, lambda engine: updates[engine].from_disk(folder, self._buckets))
            self._due_checksums = checksums = await self._host_copy.checksums() if verify else None
            await pool.each(engines, lambda engine: updates[engine].confirm(checksums))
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
                await self._load(engine, await self._host_copy.checksums() if self._config.verify_every else None)
            engine.alive = True
            await self._pool.open([] if engine.shared else [engine])  # Before the next publish can close it.

    async def reload(self, engine: Engine) -> None:
        """For an engine that was lent, while updates are held off. It is checked on the versions that others are."""
        await self._load(engine, self._due_checksums)

    async def _load(self, engine: Engine, checksums: dict[str, int] | None) -> None:
        if self.version is None:
            return
        update, readers = Update(engine, self._model, self.version), len(engine.devices)
        if self._maps_host_copy(engine):
            handles = await self._host_copy.handles(readers)
            for index, bucket in enumerate(self._buckets):
                await update.from_handles(bucket, [handles[index]] * readers)
        else:
            await update.from_disk(await self._host_copy.on_disk(), self._buckets)
        await update.confirm(checksums)

    async def _prepare_for_wakes(self) -> None:
        """In a pool an engine may be woken at any time, even while the trainer's ranks are too busy to answer."""
        mapping = [engine for engine in self._pool.engines if self._maps_host_copy(engine)]
        if len(mapping) < len(self._pool.engines):
            await self._host_copy.on_disk()
        else:
            self._host_copy.forget_folder()
        await self._host_copy.stock(_WAKES_IN_STOCK * sum(len(engine.devices) for engine in mapping))

    def _maps_host_copy(self, engine: Engine) -> bool:
        return self._config.transport != "disk" and reaches_host_copy(self._placement, engine.index)

    def _fed_by(self, transport: Transport) -> list[Engine]:
        return [engine for engine in self._pool.alive if self._feeds[engine].transport is transport]

    async def _stream(self, updates: dict[Engine, Update]) -> None:
        """Gathers each bucket while the one before it is being sent."""
        handles = await self._stage(0)
        for index in range(len(self._buckets)):
            groups = [
                (self._feeds[engine].ranks[0], self._groups[engine][0]) for engine in self._fed_by(Transport.BROADCAST)
            ]
            steps: list[Awaitable[Any]] = [
                self._pool.each(updates, functools.partial(self._receive, updates, index, handles)),
                self._broadcast_and_stage(index, groups),
            ]
            _, handles = await gather(steps)
            for engine in [engine for engine in self._groups if not engine.alive]:
                await self._disconnect(engine)
        await self._ranks.all(SendingWorker.finish_sync)

    async def _broadcast_and_stage(self, index: int, groups: list[tuple[int, str]]) -> list[str | None]:
        await gather(self._ranks.one(rank, SendingWorker.broadcast, index, group) for rank, group in groups)
        return await self._stage(index + 1) if index + 1 < len(self._buckets) else []

    async def _stage(self, index: int) -> list[str | None]:
        sharing, broadcasting = (
            frozenset(rank for engine in self._fed_by(transport) for rank in self._feeds[engine].ranks)
            for transport in (Transport.SHARED, Transport.BROADCAST)
        )
        return await self._ranks.all(SendingWorker.stage, index, sharing, broadcasting)

    async def _receive(
        self, updates: dict[Engine, Update], index: int, handles: list[str | None], engine: Engine
    ) -> None:
        feed, bucket = self._feeds[engine], self._buckets[index]
        if feed.transport is Transport.SHARED:
            await updates[engine].from_handles(bucket, [handles[rank] for rank in feed.ranks])
        elif feed.transport is Transport.BROADCAST:
            await updates[engine].from_broadcast(bucket, self._groups[engine][0])

    async def _connect(self, engine: Engine) -> None:
        if engine in self._groups:
            if self._groups[engine][1] == engine.starts:
                return
            await self._disconnect(engine)
        [rank], name, size = self._feeds[engine].ranks, f"weights-{secrets.token_hex(8)}", 1 + len(engine.devices)
        host = self._placement.nodes[self._placement.trainer[rank].node].address
        timeout_s = min(_CONNECT_S, engine.setup.timeout_s)
        port = await self._ranks.one(rank, SendingWorker.open_group, name, host, size, timeout_s)
        self._groups[engine] = name, engine.starts
        joining = engine.client.control(
            "/init_weights_update_group",
            master_address=host,
            master_port=port,
            rank_offset=1,
            world_size=size,
            group_name=name,
            backend=collective_backend(engine.setup.spec.device),
        )
        failure, _ = await gather([self._ranks.one(rank, SendingWorker.connect_group, name), joining])
        if failure:
            raise EngineLost(f"{engine.name} did not join its broadcast group: {failure}")

    async def _disconnect(self, engine: Engine) -> None:
        await self._ranks.one(self._feeds[engine].ranks[0], SendingWorker.close_group, self._groups.pop(engine)[0])
