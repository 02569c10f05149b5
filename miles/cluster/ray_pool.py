"""A job's part of a placement group that a pool owns. Imported only once the driver's Ray settings are in place."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from miles.cluster.handle import W, WorkerHandle
from miles.cluster.link import Link
from miles.cluster.placement import Device, Node, Placement
from miles.cluster.processes import ProcessId, end_workers
from miles.cluster.ray_cluster import RayCluster, run_on_node
from miles.cluster.ray_handle import RayHandle
from miles.errors import MilesError


def is_alive(nodes: Sequence[Node]) -> list[bool]:
    living = {"local", *(node["NodeID"] for node in ray.nodes() if node["Alive"])}
    return [node.id in living for node in nodes]


async def end_workers_on(node: Node, workers: Sequence[Sequence[ProcessId]], timeout_s: float) -> None:
    """Returns once their processes are gone, or the node is."""
    work = functools.partial(end_workers, workers, timeout_s)
    if node.id in ("local", ray.get_runtime_context().get_node_id()):
        left = await asyncio.to_thread(work)
    else:
        try:
            left = await run_on_node(node.id, node.address, work, {}, 2 * timeout_s)
        except ray.exceptions.RayError as error:
            if is_alive([node])[0]:
                raise MilesError(f"Node {node.address} could not end a job's workers: {error}") from None
            left = []
    if left:
        raise MilesError(f"Processes {left} on {node.host.name} were killed, and have not ended in {timeout_s:g} s.")


class PooledCluster(RayCluster):
    """A job's part of a pool's placement group. `terms` are what `RayCluster.lend` gave for the placement's devices."""

    def __init__(self, placement: Placement, terms: Mapping[str, Any], link: Link, timeout_s: float) -> None:
        super().__init__(placement, PlacementGroup(ray.PlacementGroupID.from_hex(terms["group"])), timeout_s)
        self._bundles = dict(zip(placement.devices, terms["bundles"], strict=True))
        self._gpu_ids = dict(zip(placement.devices, terms["gpu_ids"], strict=True))
        self.pool = self._link = link

    def spawn(
        self, name: str, create: Callable[[], W], device: Device, env: Mapping[str, str], log: Path, deadline_s: float
    ) -> WorkerHandle[W]:
        create = functools.partial(_create_in, os.getcwd(), create)
        handle = _PooledHandle(name, deadline_s, create, env, log, self._strategy(device))
        handle.link, handle.node, handle.timeout_s = self._link, self.placement.nodes[device.node], self._timeout_s
        return handle


def _create_in(folder: str, create: Callable[[], W]) -> W:
    """A worker starts in the folder of whoever started the pool, and plug-ins are looked for in its job's."""
    with contextlib.suppress(OSError):  # Another node may not have it.
        os.chdir(folder)
    return create()


class _PooledHandle(RayHandle[W]):
    """A handle to a worker in a pool. Once its processes are noted, the pool can end them if the driver cannot."""

    link: Link
    node: Node
    timeout_s: float
    _processes: Sequence[ProcessId] = ()

    async def note_processes(self) -> None:
        self._processes = await self._within("a call", self._result(self._actor.processes.remote()))
        self.link.send("worker", name=self.name, node=self.node.id, processes=self._processes)

    async def kill(self) -> None:
        """Returns only when the worker's memory is free. Without its pool, Ray may be gone and would not answer."""
        if not self.link.is_broken:
            await super().kill()
            if self._processes:
                await end_workers_on(self.node, [self._processes], self.timeout_s)
