"""How each engine gets its weights: a pure function of the placement."""

import enum
from dataclasses import dataclass

from miles.cluster.placement import Placement


class Transport(enum.StrEnum):
    SHARED = "shared memory"  # CUDA IPC on a GPU.
    BROADCAST = "broadcast"
    DISK = "disk"


@dataclass(frozen=True)
class Feed:
    """`ranks` are the trainer ranks that send: one for each of the engine's ranks if shared, and one if broadcast."""

    transport: Transport
    ranks: tuple[int, ...] = ()


def plan_feeds(placement: Placement, preference: str) -> list[Feed]:
    """Each engine has a broadcast group of its own, so one's death stalls no other, and the ranks share the load."""
    rank_on = {device: rank for rank, device in enumerate(placement.trainer)}

    def feed(engine: int) -> Feed:
        if preference == "disk":
            return Feed(Transport.DISK)
        if placement.is_shared(engine):
            return Feed(Transport.SHARED, tuple(rank_on[device] for device in placement.engines[engine]))
        return Feed(Transport.BROADCAST, (engine % len(rank_on),))

    return [feed(engine) for engine in range(len(placement.engines))]


def reaches_host_copy(placement: Placement, engine: int) -> bool:
    """Whether an engine can map every rank's part of the host copy. If not, it gets them through the run's folder."""
    return len({device.node for device in (*placement.trainer, *placement.engines[engine])}) == 1
