"""The trainer's worker, with its half of a weight sync. The driver imports this, so torch is imported late."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from miles.engine.slots import split_slot
from miles.trainer import TrainerSpec
from miles.trainer.worker import TrainerWorker
from miles.weights.buckets import Bucket

if TYPE_CHECKING:
    from torch import Tensor

    from miles.weights.buffers import Buffers


class Channel(Protocol):
    """A transport's connection from a trainer rank to an engine, if it needs one."""

    port: int  # Where it listens for the engine.

    def connect(self) -> None:
        """Waits for the engine. Raises RuntimeError if it does not come."""

    def send(self, flat: "Tensor") -> None:
        """Starts to send a bucket."""

    def wait(self, keep: int = 0) -> None:
        """Waits for all but the last `keep` sends."""

    def close(self) -> None: ...


class SendingWorker(TrainerWorker):
    """A trainer rank that gathers buckets, sends them, and keeps its share of the host copy."""

    def __init__(self, spec: TrainerSpec, rank: int, world_size: int, buckets: Sequence[Bucket]) -> None:
        super().__init__(spec, rank, world_size)
        self._buckets = buckets
        self._made: Buffers | None = None
        self._delta: Tensor | None = None  # Of the bucket that was staged last.
        self._channels: dict[str, Channel] = {}

    @property
    def _buffers(self) -> "Buffers":
        if self._made is None:
            from miles.weights.buffers import Buffers

            self._made = Buffers(self._buckets, self.rank, self.device.torch_device)
        return self._made

    def prepare_host_copy(self) -> None:
        """Takes its pages while the engines start, so that the first sync does not wait for them."""
        for flat in self._buffers.host.values():
            flat.zero_()
        self._cleanup.enter_context(self.device.pinned(self._buffers.host.values()))

    def stage(self, index: int, senders: frozenset[int], mapped: frozenset[int]) -> str | None:
        """Gathers a bucket on the ranks that send or keep it. Gives a handle if an engine here is to map it."""
        flat = self._gather_bucket(index, senders, self._buffers.outgoing)
        return self._keep(index, flat, mapped)

    def stage_with_delta(self, index: int, senders: frozenset[int], mapped: frozenset[int]) -> tuple[str | None, int]:
        """As `stage`, and its owner compares it with the host copy. Also gives the delta's bytes, or 0 for no delta."""
        from miles.weights.changes import encode, from_owner

        bucket, old = self._buckets[index], self._buffers.host.get(index)
        flat = self._gather_bucket(index, senders, self._buffers.outgoing if old is None else self._buffers.slot)
        own = None if flat is None or old is None else encode(bucket, flat, old)
        self._delta = from_owner(own, bucket.owner, self.device.torch_device)
        return self._keep(index, flat, mapped), 0 if self._delta is None else len(self._delta)

    def _gather_bucket(self, index: int, senders: frozenset[int], place: Callable[[int], "Tensor"]) -> "Tensor | None":
        self.require_bracket("weight export")
        buffers, names = self._buffers, [split_slot(name)[0] for name in self._buckets[index].shapes]
        for channel in self._channels.values():
            channel.wait(keep=1)
        flat = place(index) if self.rank in senders or index in buffers.host else None
        self.gather(names, None if flat is None else list(buffers.tensors(index, flat).values()))
        return flat

    def _keep(self, index: int, flat: "Tensor | None", mapped: frozenset[int]) -> str | None:
        if flat is None:
            return None
        buffers = self._buffers
        handle = buffers.handle(index, flat) if self.rank in mapped else None  # It waits for the work queued so far.
        if index in buffers.host and flat is not buffers.host[index]:
            buffers.host[index].copy_(flat, non_blocking=True)
        return handle

    def send(self, index: int, channel: str, as_delta: bool = False) -> None:
        delta = self._delta if as_delta else None
        self._channels[channel].send(self._buffers.outgoing(index) if delta is None else delta)

    def finish_sync(self) -> None:
        from miles.devices.sharing import finish_queued_work

        for channel in self._channels.values():
            channel.wait()
        finish_queued_work()  # The host copy is whole only now.
        self._delta = None
        self._buffers.free_device_slots()

    def host_handles(self, readings: int) -> dict[int, str]:
        """A handle to each bucket that this rank keeps, good for so many readings."""
        from miles.devices.sharing import allow_readings

        for flat in self._buffers.host.values():
            allow_readings(flat, readings - 1)
        return {index: self._buffers.handle(index, flat) for index, flat in self._buffers.host.items()}

    def host_checksums(self) -> dict[str, int]:
        from miles.devices.checksum import checksum

        buffers = self._buffers
        parts = (buffers.tensors(index, flat) for index, flat in buffers.host.items())
        return {name: checksum(tensor) for part in parts for name, tensor in part.items()}

    def frozen_checksums(self) -> dict[str, int]:
        """Of this rank's part of one copy of the weights under an adapter. The parts add up."""
        from miles.devices.checksum import checksum

        network = self._loaded("frozen_checksums").network
        tensors, sums = {weight.hf: weight.tensor for weight in self.spec.model.all_weights()}, Counter[str]()
        for shard in network.of_first_replica(network.frozen):
            sums[tensors[shard.name]] += checksum(network.view(shard.name))
        return sums

    def write_host_copy(self, folder: Path) -> None:
        self._buffers.write_host_copy(folder)

    def open_channel(self, name: str, create: Callable[[], Channel]) -> int:
        self._channels[name] = create()
        return self._channels[name].port

    def connect_channel(self, name: str) -> str | None:
        """Gives the cause of a failure as a value: it means that the engine is gone, not the trainer."""
        try:
            self._channels[name].connect()
        except RuntimeError as error:
            return str(error)
        return None

    def close_channel(self, name: str) -> None:
        self._channels.pop(name).close()

    def close(self) -> None:
        for name in list(self._channels):
            self.close_channel(name)
        self._made = None
        super().close()
