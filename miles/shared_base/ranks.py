"""Trainer ranks that hold one base, and a worker for each job's adapter on it. torch is imported late."""

import gc
from collections.abc import Callable, Sequence
from typing import Any, Concatenate

from miles.cluster.handle import P, R
from miles.trainer import TrainerSpec
from miles.trainer.group import A, RankGroup, Ranks
from miles.weights.buckets import Bucket
from miles.weights.sender import SendingWorker


class SharedWorker(SendingWorker):
    """A rank's process: its groups, its channels to the engines, and the frozen weights, which its bracket moves."""

    def __init__(self, spec: TrainerSpec, rank: int, world_size: int) -> None:
        super().__init__(spec, rank, world_size, ())
        self._slots: dict[int, _SlotWorker] = {}

    def load_base(self) -> None:
        from miles.trainer.rank.state import frozen_base

        self.require_bracket("load_base")
        with self._explaining_out_of_memory("loaded the model", "Set pool.adapters=1"):
            self._base = frozen_base(self.spec, self.device)

    def offload(self, move: bool) -> int:
        if move and self._base:
            self._residency.release(self._base.own_tensors(), discard=())
        return super().offload(move)

    def admit(self, slot: int, spec: TrainerSpec, buckets: Sequence[Bucket]) -> None:
        self._slots[slot] = _SlotWorker(self, spec, buckets)

    def call(self, *args: Any, to: tuple[int, str], **options: Any) -> Any:
        """`to` is a slot, and a method of its worker."""
        return getattr(self._slots[to[0]], to[1])(*args, **options)

    def dismiss(self, slot: int) -> None:
        if slot in self._slots:
            self._slots.pop(slot).close()

    def close(self) -> None:
        for slot in list(self._slots):
            self._cleanup.callback(self.dismiss, slot)
        self._base = None
        super().close()


class _SlotWorker(SendingWorker):
    """One job's part of a shared rank: its adapters, optimizers and host copy, in a bracket of its own."""

    def __init__(self, owner: SharedWorker, spec: TrainerSpec, buckets: Sequence[Bucket]) -> None:
        from miles.trainer.rank.residency import Residency

        super().__init__(spec, owner.rank, owner.world_size, buckets)
        self._owner, self.device, self._base, self._channels = owner, owner.device, owner._base, owner._channels
        self._residency = Residency(self.device, spec.scratch)
        for clean in self.device.empty_cache, gc.collect, self._residency.close:
            self._cleanup.callback(clean)

    def require_bracket(self, what: str) -> None:
        self._owner.require_bracket(what)
        super().require_bracket(what)

    def close(self) -> None:
        self._channels = {}  # They are the owner's.
        super().close()


class SlotRanks(RankGroup[SendingWorker]):
    """One slot's workers on all ranks."""

    def __init__(self, ranks: Ranks[Any], slot: int) -> None:
        self._ranks, self._slot = ranks, slot

    def __len__(self) -> int:
        return len(self._ranks)

    async def all(
        self, method: Callable[Concatenate[SendingWorker, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        return await self._ranks.all(SharedWorker.call, *args, to=(self._slot, method.__name__), **kwargs)

    async def each(self, method: Callable[[SendingWorker, A], R], arguments: Sequence[A]) -> list[R]:
        return await self._ranks.each(SharedWorker.call, arguments, to=(self._slot, method.__name__))

    async def one(
        self, rank: int, method: Callable[Concatenate[SendingWorker, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        return await self._ranks.one(rank, SharedWorker.call, *args, to=(self._slot, method.__name__), **kwargs)
