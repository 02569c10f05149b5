"""What a job needs from a cluster, and the in-process backend's version of it."""

import abc
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from miles.cluster.handle import R, W, WorkerHandle
from miles.cluster.in_process import InProcessHandle
from miles.cluster.link import Link
from miles.cluster.node import LOOPBACK
from miles.cluster.placement import Device, Node, Placement
from miles.devices.host import adopt_threads, describe_host


def local_node(device: str) -> Node:
    host = describe_host(device)
    return Node("local", LOOPBACK, host, host.gpus if device == "cuda" else None)


class Cluster(abc.ABC):
    """A placement's devices, held for a job, on which it starts workers. `pool` is the link to their pool, if any."""

    pool: Link | None = None

    def __init__(self, placement: Placement) -> None:
        self.placement = placement

    def address(self, device: Device) -> str:
        return self.placement.nodes[device.node].address

    @abc.abstractmethod
    def gpu_id(self, device: Device) -> str:
        """The device's name in CUDA_VISIBLE_DEVICES."""

    @abc.abstractmethod
    def spawn(
        self, name: str, create: Callable[[], W], device: Device, env: Mapping[str, str], log: Path, deadline_s: float
    ) -> WorkerHandle[W]: ...

    @abc.abstractmethod
    async def on_each_node(self, work: Callable[[], R], env: Mapping[str, str]) -> dict[Node, R]:
        """Runs a short function on every node that the placement uses, other than the driver's."""


class InProcessCluster(Cluster):
    """A cluster whose workers are threads of the driver."""

    def gpu_id(self, device: Device) -> str:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return visible.split(",")[device.index] if visible else str(device.index)

    def spawn(
        self, name: str, create: Callable[[], W], device: Device, env: Mapping[str, str], log: Path, deadline_s: float
    ) -> WorkerHandle[W]:
        """The one trainer rank has the first device, so it needs no pinning. An engine pins its own subprocess."""

        def create_with_its_threads() -> W:
            adopt_threads(env)
            return create()

        return InProcessHandle(name, deadline_s, create_with_its_threads)

    async def on_each_node(self, work: Callable[[], R], env: Mapping[str, str]) -> dict[Node, R]:
        return {}
