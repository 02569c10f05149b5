"""The memory on a trainer rank that buckets are gathered in."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

from miles.devices.sharing import release_shared, serialize, shared_buffer
from miles.weights.buckets import Bucket

_HOST = torch.device("cpu")


class Buffers:
    """A rank's lasting buffers: its share of the host copy, and two slots that the other buckets pass through."""

    def __init__(self, buckets: Sequence[Bucket], rank: int, device: torch.device) -> None:
        self._buckets, self._device = buckets, device
        self.host = {i: shared_buffer(bucket.nbytes, _HOST) for i, bucket in enumerate(buckets) if bucket.owner == rank}
        self._host_views = {index: views(buckets[index], flat) for index, flat in self.host.items()}
        self._slots: dict[int, torch.Tensor] = {}

    def outgoing(self, index: int) -> torch.Tensor:
        """Where a bucket is gathered and sent from."""
        return self.host[index] if index in self.host and self._device == _HOST else self.slot(index)

    def slot(self, index: int) -> torch.Tensor:
        """It is free again once the bucket after it has been gathered."""
        if index % 2 not in self._slots:
            self._slots[index % 2] = shared_buffer(max(bucket.nbytes for bucket in self._buckets), self._device)
        return self._slots[index % 2][: self._buckets[index].nbytes]

    def tensors(self, index: int, flat: torch.Tensor) -> dict[str, torch.Tensor]:
        if flat is not self.host.get(index):
            return views(self._buckets[index], flat)
        return self._host_views[index]

    def handle(self, index: int, flat: torch.Tensor) -> str:
        """The bucket in SGLang's `flattened_bucket` format."""
        metadata = [
            SimpleNamespace(
                name=name, shape=shape, dtype=getattr(torch, kind), start_idx=start, end_idx=end, numel=end - start
            )
            for name, shape, kind, start, end in self._buckets[index].spans()
        ]
        return serialize({"flattened_tensor": flat, "metadata": metadata})

    def write_host_copy(self, folder: Path) -> None:
        for index, flat in self.host.items():
            save_file(self.tensors(index, flat), folder / f"bucket-{index}.safetensors")

    def free_device_slots(self) -> None:
        """On a GPU, the engine needs the room. In host memory, a fresh buffer costs more than the copy into it."""
        if self._device != _HOST:
            self._slots.clear()
            release_shared(self._device)


def views(bucket: Bucket, flat: torch.Tensor) -> dict[str, torch.Tensor]:
    spans = bucket.spans()
    return {name: flat[start:end].view(getattr(torch, kind)).view(shape) for name, shape, kind, start, end in spans}
