"""One SGLang server, as the driver sees it: its processes, its memory, and the version that it has confirmed."""

import asyncio
import collections
import functools
import itertools
import secrets
import time
from collections.abc import Awaitable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from miles.cluster.base import Cluster
from miles.cluster.handle import R, WorkerHandle, gather
from miles.devices.engine_options import cache_tags
from miles.devices.host import worker_environment
from miles.engine.client import EngineClient, EngineLost
from miles.engine.depot_client import DepotClient
from miles.engine.launch import EngineSpec
from miles.engine.worker import EngineWorker, Keys
from miles.errors import MilesError, WorkerUnreachable

_POLL_S = 0.05
_END_S = 8.0  # For a killed server's processes to go. After that, its workers are killed too.
_LOG_TAIL = 25
_SLOWER_RANKS_S = 3.0  # Only its first rank answers a release.
_MEASURABLE_BYTES = 32 << 20  # Less than this is lost in the allocator's noise.


@dataclass(frozen=True)
class EngineSetup:
    """What all of a job's engines have in common. The sizes are for a whole engine."""

    spec: EngineSpec
    logs: Path
    env: Mapping[str, str]
    threads: int
    weight_bytes: int
    cache_bytes_per_token: int
    state_bytes: int  # Of all slots for recurrent states.

    @property
    def timeout_s(self) -> float:
        return self.spec.timeout_s


class Engine:
    """One SGLang server, with a worker on each node that it spans."""

    def __init__(self, index: int, setup: EngineSetup, cluster: Cluster) -> None:
        self.index, self.name, self.setup = index, f"engine-{index}", setup
        self.devices = cluster.placement.engines[index]
        self.shared = cluster.placement.is_shared(index)
        self.log = setup.logs / f"{self.name}.log"
        self.alive = False
        self.version: int | None = None
        self.starts = 0
        self.depot: DepotClient[Any] | None = None  # In a large job.
        self._cluster = cluster
        self._workers: list[WorkerHandle[EngineWorker]] = []
        self._keys, self._url = Keys(secrets.token_hex(24), secrets.token_hex(24)), ""
        self._client: EngineClient | None = None
        self._released: set[str] = set()
        self._paused = self._is_updating = False
        self._cache_bytes = 0

    @property
    def client(self) -> EngineClient:
        if self._client is None:
            raise EngineLost(f"{self.name} is not running.")
        return self._client

    async def start(self) -> None:
        """Returns once the server answers. It has no confirmed version yet."""
        self._is_updating = False
        self.starts += 1
        self._released, self._paused, self.version = set(), False, None
        if self._workers:
            await _on_workers(worker.call(EngineWorker.restart_server) for worker in self._workers)
        else:
            self._url = await self._launch(self._keys)
        self._client = EngineClient(self.name, self._url, self._keys, self.setup.timeout_s, self.depot)
        deadline = time.monotonic() + self.setup.timeout_s
        while not await self._answers():
            if not await self.is_running():
                raise EngineLost(f"{self.name} exited as it started. {self.log_tail()}")
            if time.monotonic() > deadline:
                raise EngineLost(f"{self.name} did not start within engine.timeout_s. {self.log_tail()}")
            await asyncio.sleep(_POLL_S)
        await _on_workers(worker.note_processes() for worker in self._workers)
        tokens = (await self.client.info("/server_info"))["max_total_num_tokens"]
        if tokens < self.setup.spec.context:
            raise MilesError(
                f"{self.name} has a cache of {tokens} tokens, and one sample may need {self.setup.spec.context}. "
                "Lower data.max_prompt_tokens or rollout.max_new_tokens, or raise engine.tp."
            )
        self._cache_bytes = tokens * self.setup.cache_bytes_per_token + self.setup.state_bytes

    async def stop(self, *, for_good: bool = False) -> None:
        """Ends the server, which frees its devices. Workers that can start it again stay, unless it is `for_good`."""
        self.alive, self.version = False, None
        client, self._client = self._client, None
        if client:
            await client.close()
        if for_good or not await self._end_server():
            await gather(worker.kill() for worker in self._workers)
            self._workers = []

    async def is_running(self) -> bool:
        try:
            return all(await gather(worker.call(EngineWorker.is_running) for worker in self._workers))
        except WorkerUnreachable:
            return False

    async def pause(self) -> None:
        if not self._paused:
            await self.client.control("/pause_generation", mode="retract")
            self._paused = True

    async def unpause(self) -> None:
        if self._paused:
            await self.client.control("/continue_generation", torch_empty_cache=False)
            self._paused = False

    async def begin_update(self) -> None:
        """Buckets load only between this and `end_update`. A sync that failed may have left an update open."""
        if not self._is_updating:
            self._is_updating = True
            await self.client.control("/begin_weight_update")

    async def end_update(self) -> None:
        if self._is_updating:
            self._is_updating = False
            await self.client.control("/end_weight_update")

    async def release(self, *, weights: bool, to_lend: bool = False) -> None:
        """Frees the caches, and perhaps the weights. SGLang answers 200 even if it frees nothing, so measure."""
        tags = cache_tags(self.setup.spec.device) + ["weights"] * weights
        expected = self._cache_bytes + self.setup.weight_bytes * weights
        # What stays would cost another job its memory, so less may stay.
        least = max(expected / 2, (0.9 * expected - _MEASURABLE_BYTES) * to_lend)
        before = await self._resident_bytes()
        self._released |= set(tags)
        if weights:
            self.version = None  # They come back as zeros, which SGLang would serve.
        await self.client.control("/release_memory_occupation", tags=tags)
        deadline = time.monotonic() + _SLOWER_RANKS_S
        while expected >= _MEASURABLE_BYTES and (freed := before - await self._resident_bytes()) < least:
            if time.monotonic() > deadline:
                raise MilesError(
                    f"{self.name} was to release {expected >> 20} MiB, and freed {freed >> 20}. "
                    f"Run `miles doctor`{', or use placement.offload=never' * (not to_lend)}. Its log: {self.log}"
                )
            await asyncio.sleep(_POLL_S)

    async def resume(self, *, weights_only: bool = False) -> None:
        tags = self._released & {"weights"} if weights_only else self._released
        if tags:
            await self.client.control("/resume_memory_occupation", tags=sorted(tags))
            self._released = self._released - tags

    def log_tail(self) -> str:
        lines: Iterable[str] = ()
        with suppress(FileNotFoundError), self.log.open(errors="replace") as file:
            lines = collections.deque(file, _LOG_TAIL)
        return "\n".join([f"Its log, {self.log}, ends:", *(f"  {line[:300].rstrip()}" for line in lines)])

    async def _launch(self, keys: Keys) -> str:
        cluster, setup = self._cluster, self.setup
        parts = [list(devices) for _, devices in itertools.groupby(self.devices, lambda device: device.node)]
        for number, part in enumerate(parts):
            name = f"{self.name}-node-{number}" if number else self.name
            log = setup.logs / f"{name}.log"
            env = {**worker_environment(setup.spec.device, list(map(cluster.gpu_id, part)), setup.threads), **setup.env}
            create = functools.partial(EngineWorker, setup.spec, keys, cluster.address(part[0]), log, env)
            self._workers.append(cluster.spawn(name, create, part[0], {}, log, setup.timeout_s))
        await _on_workers(worker.wait_ready() for worker in self._workers)
        await _on_workers(worker.note_processes() for worker in self._workers)
        meeting = None
        if len(parts) > 1:
            [port] = await _on_workers([self._workers[0].call(EngineWorker.reserve_port)])
            meeting = f"{cluster.address(self.devices[0])}:{port}"
        launches = (
            worker.call(EngineWorker.launch, len(parts), rank, meeting) for rank, worker in enumerate(self._workers)
        )
        return (await _on_workers(launches))[0]

    async def _end_server(self) -> bool:
        try:
            async with asyncio.timeout(_END_S + 1):
                return all(await gather(worker.call(EngineWorker.end_server, _END_S) for worker in self._workers))
        except (TimeoutError, MilesError):
            return False

    async def _answers(self) -> bool:
        try:
            await self.client.info()
        except EngineLost:
            return False
        return True

    async def _resident_bytes(self) -> int:
        return sum(await _on_workers(worker.call(EngineWorker.resident_bytes) for worker in self._workers))


async def _on_workers(calls: Iterable[Awaitable[R]]) -> list[R]:
    """An engine is lost with any one of its workers."""
    try:
        return await gather(calls)
    except WorkerUnreachable as error:
        raise EngineLost(str(error)) from None
