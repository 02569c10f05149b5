"""A placement's devices as one Ray placement group. Imported only once the driver's Ray settings are in place."""

import asyncio
import functools
import os
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from miles.cluster.base import Cluster
from miles.cluster.handle import R, W, WorkerHandle, gather
from miles.cluster.placement import Device, Node, Placement
from miles.cluster.ray_handle import RayHandle
from miles.devices.host import describe_host
from miles.errors import ConfigError, MilesError

_RESOURCE = {"cpu": "CPU", "cuda": "GPU"}
_NODE_LABEL = "ray.io/node-id"


async def run_on_node(node_id: str, address: str, work: Callable[[], R], env: Mapping[str, str], timeout_s: float) -> R:
    def task() -> Any:
        os.environ.update(env)
        return work()

    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
    # max_calls ends the process afterwards, so that its imports and variables do not pass to a later worker.
    reference = ray.remote(num_cpus=0, max_calls=1, max_retries=0)(task).options(scheduling_strategy=strategy).remote()
    try:
        return await asyncio.wait_for(reference, timeout_s)
    except TimeoutError:
        raise MilesError(f"Node {address} did not answer in {timeout_s:g} s. Raise cluster.timeout_s.") from None
    except ray.exceptions.RayTaskError as error:
        fix = "" if isinstance(error.cause, ConfigError) else " Install the same miles on every node."
        raise ConfigError(f"Node {address}: {error.cause}{fix}") from None


async def find_nodes(device: str, count: int, timeout_s: float) -> list[Node]:
    """The cluster's nodes that have devices, the driver's first and then by address."""
    deadline = asyncio.get_running_loop().time() + timeout_s
    while len(alive := [node for node in ray.nodes() if node["Alive"]]) < count:
        if asyncio.get_running_loop().time() > deadline:
            arrived = ", ".join(f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})" for node in alive)
            raise MilesError(
                f"Only {len(alive)} of cluster.nodes={count} arrived in {timeout_s:g} s: {arrived}. "
                "Start the others, or raise cluster.timeout_s."
            )
        await asyncio.sleep(0.5)
    own = ray.get_runtime_context().get_node_id()
    alive.sort(key=lambda node: (node["NodeID"] != own, node["NodeManagerAddress"]))

    async def describe(node: dict[str, Any], devices: int) -> Node:
        identity = node["NodeID"], node["NodeManagerAddress"]
        return Node(
            *identity, await run_on_node(*identity, functools.partial(describe_host, device), {}, timeout_s), devices
        )

    counts = [(node, int(node["Resources"].get(_RESOURCE[device], 0))) for node in alive]
    nodes = await gather(describe(node, devices) for node, devices in counts if devices)
    if not nodes:
        raise ConfigError(f"No node of the cluster has a {_RESOURCE[device]}. Check cluster.address and run.device.")
    return nodes


class RayCluster(Cluster):
    """A cluster whose workers are Ray actors, in a placement group with one bundle for each device."""

    def __init__(self, placement: Placement, group: Any, timeout_s: float) -> None:
        super().__init__(placement)
        self._group, self._timeout_s = group, timeout_s
        self._bundles = {device: index for index, device in enumerate(placement.devices)}
        self._gpu_ids: dict[Device, str] = {}

    def gpu_id(self, device: Device) -> str:
        return self._gpu_ids.get(device, "")

    def spawn(
        self, name: str, create: Callable[[], W], device: Device, env: Mapping[str, str], log: Path, deadline_s: float
    ) -> WorkerHandle[W]:
        """Workers claim none of their bundle's resources, so that a trainer rank and an engine can share it."""
        return RayHandle(name, deadline_s, create, env, log, self._strategy(device))

    def lend(self, devices: Sequence[Device]) -> dict[str, Any]:
        """What another driver needs to start workers on these devices."""
        return {
            "address": ray.get_runtime_context().gcs_address,
            "group": self._group.id.hex(),
            "bundles": [self._bundles[device] for device in devices],
            "gpu_ids": [self.gpu_id(device) for device in devices],
        }

    async def on_each_node(self, work: Callable[[], R], env: Mapping[str, str]) -> dict[Node, R]:
        own = ("local", ray.get_runtime_context().get_node_id())
        used = (self.placement.nodes[number] for number in sorted({device.node for device in self._bundles}))
        nodes = [node for node in used if node.id not in own]
        results = await gather(run_on_node(node.id, node.address, work, env, self._timeout_s) for node in nodes)
        return dict(zip(nodes, results, strict=True))

    async def order_by_gpu(self) -> None:
        """Ray gives a node's bundles their GPUs in any order, and neighbouring ranks want neighbouring GPUs."""
        probe = ray.remote(num_cpus=0, num_gpus=1)(lambda: str(ray.get_gpu_ids()[0]))
        strategies = [PlacementGroupSchedulingStrategy(self._group, bundle) for bundle in self._bundles.values()]
        ids = await gather(probe.options(scheduling_strategy=strategy).remote() for strategy in strategies)
        devices = list(self._bundles)
        order = sorted(range(len(ids)), key=lambda bundle: (devices[bundle].node, len(ids[bundle]), ids[bundle]))
        self._bundles = dict(zip(devices, order, strict=True))
        self._gpu_ids = {device: ids[bundle] for device, bundle in self._bundles.items()}

    def _strategy(self, device: Device) -> Any:
        return PlacementGroupSchedulingStrategy(self._group, self._bundles[device])


@asynccontextmanager
async def reserve(placement: Placement, device: str, timeout_s: float) -> AsyncIterator[RayCluster]:
    node_ids = [placement.nodes[each.node].id for each in placement.devices]
    group = ray.util.placement_group(
        [{_RESOURCE[device]: 1} for _ in node_ids],
        bundle_label_selector=None if "local" in node_ids else [{_NODE_LABEL: node_id} for node_id in node_ids],
    )
    try:
        deadline = asyncio.get_running_loop().time() + timeout_s
        while ray.util.placement_group_table(group)["state"] != "CREATED":
            if asyncio.get_running_loop().time() > deadline:
                raise MilesError(
                    f"The cluster did not free {len(node_ids)} devices in {timeout_s:g} s: another job may hold them. "
                    "Ask for fewer under `placement`, or raise cluster.timeout_s."
                )
            await asyncio.sleep(0.05)
        cluster = RayCluster(placement, group, timeout_s)
        if device == "cuda":
            await asyncio.wait_for(cluster.order_by_gpu(), timeout_s)
        yield cluster
    finally:
        ray.util.remove_placement_group(group)
