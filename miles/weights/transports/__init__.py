"""The ways in which weights reach an engine, one in each file, and the choice among them."""

from miles.cluster.placement import Placement
from miles.weights.transports.base import Transport
from miles.weights.transports.broadcast import Broadcast
from miles.weights.transports.disk import Disk
from miles.weights.transports.shared_memory import SharedMemory


def choose_transport(setting: str, placement: Placement, engine: int) -> type[Transport]:
    """`setting` is `weights.transport`."""
    if setting == "disk":
        return Disk
    return SharedMemory if placement.is_shared(engine) else Broadcast


def choose_restorer(setting: str, placement: Placement, engine: int) -> type[SharedMemory | Disk]:
    """How an engine that missed a version gets the host copy. It can map it only if all of that is on its node."""
    nodes = {device.node for device in (*placement.trainer, *placement.engines[engine])}
    return SharedMemory if setting != "disk" and len(nodes) == 1 else Disk
