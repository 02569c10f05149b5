"""The ways in which weights reach an engine, one in each file, and the choice among them."""

from collections.abc import Mapping
from typing import Any

from miles.cluster.placement import Placement
from miles.config.schema import WeightsConfig
from miles.devices.host import AMPLE_BYTES
from miles.weights.transports.base import Transport
from miles.weights.transports.broadcast import Broadcast
from miles.weights.transports.delta import Delta, why_no_delta
from miles.weights.transports.disk import Disk
from miles.weights.transports.shared_memory import SharedMemory


def usable_setting(config: WeightsConfig, dtype: str, engine_args: Mapping[str, Any], sends_adapter: bool) -> str:
    """`weights.transport`, or `broadcast` where no delta is to be sent. In float32, nearly every weight changes."""
    if config.transport == "disk":
        return config.transport
    is_dense = config.transport == "auto" and dtype == "float32"
    return "broadcast" if is_dense or why_no_delta(config, engine_args, sends_adapter) else config.transport


def choose_transport(setting: str, placement: Placement, engine: int) -> type[Transport]:
    """`setting` is from `usable_setting`. NVLink and RDMA carry a bucket faster than it is compared."""
    if setting == "disk":
        return Disk
    if placement.is_shared(engine):
        return SharedMemory
    nodes = _nodes(placement, engine)
    is_slow = len(nodes) > 1 and any(placement.nodes[node].host.uses_tcp for node in nodes)
    return Delta if setting == "delta" or (setting == "auto" and is_slow) else Broadcast


def choose_restorer(setting: str, placement: Placement, engine: int) -> type[SharedMemory | Disk]:
    """How an engine that missed a version gets the host copy. It can map it only if all of that is on its node."""
    return SharedMemory if setting != "disk" and len(_nodes(placement, engine)) == 1 else Disk


def default_bucket_mib(setting: str, device: str, placement: Placement) -> float | None:
    """No limit where engines only map a lone rank's host copy. That takes no memory, and each bucket costs calls."""
    maps = all(choose_transport(setting, placement, index) is SharedMemory for index in range(len(placement.engines)))
    return AMPLE_BYTES / 2**20 if device == "cpu" and len(placement.trainer) == 1 and maps else None


def _nodes(placement: Placement, engine: int) -> set[int]:
    return {device.node for device in (*placement.trainer, *placement.engines[engine])}
