"""The loop's wait for a step's batch, or for its next part."""

import asyncio
from collections.abc import Awaitable, Callable

from miles.rollout.batches import Batch
from miles.rollout.early import EarlyParts
from miles.sample import Group
from miles.tracking.stopwatch import Stopwatch

_LOOK_S, _LOOK_S_PER_GROUP = 0.01, 2e-4  # Tokens arrive without an event, and each look passes over all groups.


class Arrival:
    """One step's groups on their way to the trainer: any parts that come early, and then the whole `batch`.

    `on_batch` is called once that is whole, before any more of it is trained on.
    """

    def __init__(
        self,
        whole: Awaitable[Batch],
        early: EarlyParts | None,
        groups: int,
        stopwatch: Stopwatch,
        on_batch: Callable[[Batch], None],
    ) -> None:
        self._early, self._stopwatch, self._on_batch = early, stopwatch, on_batch
        self._look_s = _LOOK_S + groups * _LOOK_S_PER_GROUP if early else None
        self._whole = asyncio.create_task(_with_exit_as_result(whole))
        self._batch: Batch | None = None
        self._part: list[Group] = []

    @property
    def is_whole(self) -> bool:
        return self._batch is not None

    @property
    def batch(self) -> Batch:
        assert self._batch, "its parts come first"
        return self._batch

    async def wait(self) -> None:
        """Until the trainer has something to do."""
        while not self._part:
            if self._whole.done() and not self._batch:
                if isinstance(result := self._whole.result(), SystemExit):
                    raise result
                self._batch = result
                self._on_batch(result)
            if self._early:
                self._part = self._early.take(self._batch.groups if self._batch else None)
            if self._part or self._batch:
                return
            with self._stopwatch.phase("rollout"):
                await asyncio.wait([self._whole], timeout=self._look_s)

    async def next_part(self) -> list[Group]:
        """Empty once all that is left is to be trained on with the batch."""
        await self.wait()
        part, self._part = self._part, []
        return part

    async def close(self) -> None:
        self._whole.cancel()
        await asyncio.gather(self._whole, return_exceptions=True)


async def _with_exit_as_result(work: Awaitable[Batch]) -> Batch | SystemExit:
    """A plug-in's `exit()` that left a task would end the event loop, and nothing would be saved."""
    try:
        return await work
    except SystemExit as leaving:
        return leaving
