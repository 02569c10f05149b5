"""Sends each version to the engines, and keeps it in the trainer's host memory for those that miss it."""

from collections import Counter
from collections.abc import Awaitable, Mapping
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
from miles.weights.transports import SharedMemory, Transport, choose_restorer, choose_transport, usable_setting
from miles.weights.transports.base import Staged

_WAKES_IN_STOCK = 1000  # For each engine. After that many in one step, a wake waits for the trainer to answer.


class Publisher:
    """Brings every engine to the newest version of each weight set, by that engine's own transport.

    A job has one set. Jobs that share a base have one each, and `version` then counts the changes to any of them.
    """

    def __init__(self, config: WeightsConfig, cluster: Cluster, ranks: Ranks[SendingWorker], pool: EnginePool) -> None:
        placement, setting = cluster.placement, config.transport
        if pool.engines:
            spec = pool.engines[0].setup.spec
            setting = usable_setting(config, spec.dtype, spec.args, sends_adapter=spec.model.adapter is not None)
        self.version: int | None = None
        self._verify_every, self._pool, self._lends = config.verify_every, pool, cluster.pool is not None
        self._transports = {
            engine: choose_transport(setting, placement, engine.index)(engine, placement, ranks)
            for engine in pool.engines
        }
        self._restorers = {engine: choose_restorer(setting, placement, engine.index) for engine in pool.engines}
        # What the engines hold, with its checksums if its version is one that is checked.
        self._published: dict[HostCopy, dict[str, int] | None] = {}
        self._frozen_checksums = Counter[str]()
        self._proven_patches: set[str] = set()  # The tensors whose first delta has been checksummed.

    async def publish(self, copy: HostCopy, version: int, step: int) -> int:
        """Inside the bracket. Engines apart from the trainer serve again at once, and the others when they wake.

        Gives the bytes that were sent, over all engines.
        """
        if not self._pool.engines:
            self.version = version
            return 0
        pool, every, transports = self._pool, self._verify_every, self._transports
        async with pool.updates.held():
            is_first = self.version is None or copy not in self._published  # Or the sync before has failed.
            for engine, transport in transports.items():
                transport.patches = transport.can_patch and not is_first and engine.version == self.version
            verify = bool(every) and (is_first or step % every == 0)
            if verify and copy.weights.frozen and not self._frozen_checksums:
                for part in await copy.ranks.all(SendingWorker.frozen_checksums):
                    self._frozen_checksums.update(part)
            self.version, engines = None, pool.alive
            copy.forget_folder()
            await pool.close(engines)
            await pool.each(engines, lambda engine: engine.resume(weights_only=True))
            await pool.each(engines, lambda engine: transports[engine].connect())
            deliveries = {engine: Delivery(engine, copy.weights, version) for engine in engines}
            await self._stream(copy, deliveries)
            await pool.each(engines, lambda engine: transports[engine].finish(deliveries[engine], copy))
            patched = {name for delivery in deliveries.values() for name in delivery.patched}
            verify = verify or not patched <= self._proven_patches
            self._published[copy] = checksums = await self._checksums(copy) if verify else None
            await pool.each(engines, lambda engine: deliveries[engine].confirm(checksums))
            self.version = version
            self._proven_patches.update(*(deliveries[engine].patched for engine in engines if engine.alive))
            await pool.open([engine for engine in engines if not engine.shared])
            if self._lends:
                await self._prepare_for_wakes(copy)
            else:
                copy.forget_folder()
            return sum(delivery.sent_bytes for delivery in deliveries.values())

    async def withdraw(self, copy: HostCopy) -> None:
        """From now on, an engine that starts does not get this set."""
        async with self._pool.updates.held():
            self._published.pop(copy, None)
            copy.forget_folder()

    async def restore(self, engine: Engine) -> None:
        """Outside the bracket: loads the host copies into a fresh or woken engine."""
        async with self._pool.updates.held_off():
            for copy in self._published if self.version is not None else ():
                await self._load(engine, copy, await self._checksums(copy) if self._verify_every else None)
            engine.alive = True
            await self._pool.open([] if engine.shared else [engine])  # Before the next publish can close it.

    async def reload(self, engine: Engine) -> None:
        """For an engine that was lent, while updates are held off. It is checked on the versions that others are."""
        for copy, checksums in self._published.items():
            await self._load(engine, copy, checksums)

    async def _checksums(self, copy: HostCopy) -> dict[str, int]:
        return {**self._frozen_checksums, **await copy.checksums()}

    async def _load(self, engine: Engine, copy: HostCopy, checksums: dict[str, int] | None) -> None:
        if self.version is not None:
            delivery = Delivery(engine, copy.weights, self.version)
            await self._restorers[engine].load_host_copy(delivery, copy)
            await delivery.confirm(checksums)

    async def _prepare_for_wakes(self, copy: HostCopy) -> None:
        """In a pool an engine may be woken at any time, even while the trainer's ranks are too busy to answer."""
        mapping = [engine for engine, restorer in self._restorers.items() if restorer is SharedMemory]
        if len(mapping) < len(self._pool.engines):
            await copy.on_disk()
        else:
            copy.forget_folder()
        await copy.stock(_WAKES_IN_STOCK * sum(len(engine.devices) for engine in mapping))

    @property
    def _live(self) -> list[Transport]:
        return [self._transports[engine] for engine in self._pool.alive]

    async def _stream(self, copy: HostCopy, deliveries: Mapping[Engine, Delivery]) -> None:
        """Gathers each bucket while the one before it is being sent."""
        streamed = [engine for engine in deliveries if self._transports[engine].senders]
        first: list[Awaitable[Any]] = [self._stage(copy, 0), self._pool.each(streamed, Engine.begin_update)]
        staged, _ = await gather(first)
        for index, bucket in enumerate(copy.buckets):
            steps: list[Awaitable[Any]] = [
                self._receive(deliveries, bucket, staged),
                self._send_and_stage_next(copy, index, self._live),
            ]
            _, staged = await gather(steps)
            for engine, transport in self._transports.items():
                if not engine.alive:
                    await transport.disconnect()
        await copy.ranks.all(SendingWorker.finish_sync)

    async def _receive(self, deliveries: Mapping[Engine, Delivery], bucket: Bucket, staged: Staged) -> None:
        await self._pool.each(deliveries, lambda each: self._transports[each].receive(deliveries[each], bucket, staged))

    async def _send_and_stage_next(self, copy: HostCopy, index: int, transports: list[Transport]) -> Staged:
        await gather(call for transport in transports for call in transport.send(copy.ranks, index))
        return await self._stage(copy, index + 1) if index + 1 < len(copy.buckets) else Staged(())

    async def _stage(self, copy: HostCopy, index: int) -> Staged:
        live = self._live
        senders = frozenset(rank for each in live for rank in each.senders)
        mapped = frozenset(rank for each in live if each.needs_handles for rank in each.senders)
        if not any(each.patches for each in live):
            return Staged(await copy.ranks.all(SendingWorker.stage, index, senders, mapped))
        answers = await copy.ranks.all(SendingWorker.stage_with_delta, index, senders, mapped)
        return Staged([handle for handle, _ in answers], delta_bytes=answers[0][1])
