"""An engine reads safetensors from a folder that all nodes see."""

from collections.abc import Iterable
from pathlib import Path

from miles.weights.delivery import Delivery
from miles.weights.host_copy import HostCopy
from miles.weights.transports.base import Transport


class Disk(Transport):
    """Waits until the host copy is whole, and has the engine read it from the run's folder."""

    name = "disk"

    async def finish(self, delivery: Delivery, host_copy: HostCopy) -> None:
        await self.load_host_copy(delivery, host_copy)

    @staticmethod
    async def load_host_copy(delivery: Delivery, host_copy: HostCopy) -> None:
        names = (name for bucket in host_copy.buckets for name in bucket.shapes)
        await load_folder(delivery, await host_copy.on_disk(), names)


async def load_folder(delivery: Delivery, folder: Path, names: Iterable[str]) -> None:
    """`names` are the tensors in it."""
    await delivery.load_at_once("/update_weights_from_disk", names, model_path=str(folder), load_format="safetensors")
