"""How the driver reads the weights that the trainer's ranks keep in host memory."""

import asyncio
import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path

from miles.trainer.group import RankGroup
from miles.weights.buckets import Bucket
from miles.weights.sender import SendingWorker
from miles.weights.weight_set import WeightSet


class HostCopy:
    """The newest weights, kept in host memory by the trainer's ranks, from which a woken or restarted engine loads.

    A rank answers one call at a time, so what an engine needs to wake can be fetched ahead.
    """

    def __init__(
        self, ranks: RankGroup[SendingWorker], weights: WeightSet, buckets: Sequence[Bucket], scratch: Path
    ) -> None:
        self.ranks, self.weights, self.buckets, self._scratch = ranks, weights, buckets, scratch
        self._handles: dict[int, str] = {}
        self._readings = 0
        self._folder: Path | None = None
        self._fetching = asyncio.Lock()

    async def handles(self, readers: int) -> dict[int, str]:
        """By bucket. The buffers last, so the same handles lead to every version."""
        async with self._fetching:
            await self.stock(readers)
            self._readings -= readers
        return self._handles

    async def stock(self, readings: int) -> None:
        if (lacking := readings - self._readings) > 0:
            for part in await self.ranks.all(SendingWorker.host_handles, lacking):
                self._handles |= part
            self._readings += lacking

    async def checksums(self) -> dict[str, int]:
        return {
            name: value for part in await self.ranks.all(SendingWorker.host_checksums) for name, value in part.items()
        }

    async def on_disk(self) -> Path:
        """Written once, and kept until `forget_folder`."""
        async with self._fetching:
            if self._folder is None:
                folder = self._scratch / f"weights-{secrets.token_hex(4)}"  # A new name defeats a stale NFS cache.
                folder.mkdir(parents=True)
                try:
                    await self.ranks.all(SendingWorker.write_host_copy, folder)
                    self._folder = folder
                finally:
                    if self._folder is None:
                        shutil.rmtree(folder, ignore_errors=True)
            return self._folder

    def forget_folder(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder = None
