"""What the publisher asks of a transport."""

from collections.abc import Awaitable, Sequence
from typing import ClassVar, NamedTuple

from miles.cluster.placement import Placement
from miles.engine.engine import Engine
from miles.trainer.group import RankGroup, Ranks
from miles.weights.buckets import Bucket
from miles.weights.delivery import Delivery
from miles.weights.host_copy import HostCopy
from miles.weights.sender import SendingWorker


class Staged(NamedTuple):
    """What the trainer's ranks have ready of a bucket."""

    handles: Sequence[str | None]  # By rank.
    delta_bytes: int = 0  # 0 if it has no delta.


class Transport:
    """The driver's end of one engine's way to get each version. A subclass overrides the steps that it needs.

    A sync calls `connect`; then, for each bucket that `senders` have gathered, `send` and `receive` at the same time;
    and then `finish`. `EngineLost` from any of them loses only this engine. An engine that has missed a version
    gets it by `choose_restorer` instead.
    """

    name: ClassVar[str]  # As a plan shows it.
    needs_handles: ClassVar[bool] = False  # Whether the engine maps its senders' buffers.
    can_patch: ClassVar[bool] = False  # Whether it can send a delta.
    patches = False  # Whether it does in this sync: the engine holds the version that the host copy had.

    def __init__(self, engine: Engine, placement: Placement, ranks: Ranks[SendingWorker]) -> None:
        self.engine, self._placement, self._ranks = engine, placement, ranks
        self.senders = self.choose_senders(placement, engine.index)

    @staticmethod
    def choose_senders(placement: Placement, engine: int) -> tuple[int, ...]:
        """The trainer ranks that gather each bucket for an engine."""
        return ()

    async def connect(self) -> None:
        """The engine may have been restarted since the last sync."""

    def send(self, ranks: RankGroup[SendingWorker], index: int) -> Sequence[Awaitable[None]]:
        """The calls that make the senders among `ranks` start on a bucket. The next is gathered once they return."""
        return ()

    async def receive(self, delivery: Delivery, bucket: Bucket, staged: Staged) -> None:
        """Has the engine load a bucket."""

    async def finish(self, delivery: Delivery, host_copy: HostCopy) -> None:
        """The host copy now holds the whole version."""

    async def disconnect(self) -> None:
        """After each bucket for which the engine was dead."""
