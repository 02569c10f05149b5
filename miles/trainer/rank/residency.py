"""Takes a rank's state off its device, and checks that the memory was really given back."""

from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from miles.devices.runtime import Device
from miles.errors import MilesError

# Allocators keep the pages that they share with live data, and other threads allocate meanwhile.
_SLACK_BYTES = 2**25


class Residency:
    """The tensors that a rank has taken off its device in this bracket, and the memory that this freed."""

    def __init__(self, device: Device, scratch: Path) -> None:
        self._device = device
        self._offloader = device.offloader(scratch)
        self._moved = self._emptied = self._fell = 0

    def release(self, move: Iterable[Tensor], discard: Iterable[Tensor]) -> None:
        self._device.synchronize()
        before = self._device.resident_bytes()
        self._emptied += self._offloader.discard(discard)
        moved = self._offloader.move(move)
        self._device.empty_cache()
        self._moved += moved
        self._emptied += moved
        self._fell += before - self._device.resident_bytes()

    def confirm(self) -> int:
        """Returns the bytes moved since `restore`."""
        if self._fell < self._emptied // 2 - _SLACK_BYTES:
            raise MilesError(
                f"The trainer offloaded {self._emptied >> 20} MiB, but its memory fell by only {self._fell >> 20} MiB. "
                "If another allocator is preloaded (LD_PRELOAD), remove it. "
                "Otherwise set placement.mode=split, or outside a pool placement.offload=never if everything fits."
            )
        return self._moved

    def restore(self) -> None:
        self._offloader.restore()
        self._moved = self._emptied = self._fell = 0

    def close(self) -> None:
        self._offloader.close()
