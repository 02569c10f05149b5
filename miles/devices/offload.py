"""Moves tensors' memory off a device and back. The tensors, and every view of them, stay the same objects."""

import ctypes
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from miles.errors import MilesError


class FileStore:
    """A file in which a CPU's offloaded bytes wait. It has no name, so it goes when the process does."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

    def write(self, offset: int, storage: torch.UntypedStorage) -> None:
        try:
            self._file.seek(offset)
            self._file.write(_memory(storage))
            self._file.flush()
        except OSError as error:
            raise MilesError(
                f"Cannot offload the trainer to {self._folder} ({error}). "
                "Free some disk space there, or set placement.offload=never."
            ) from None

    def read(self, offset: int, storage: torch.UntypedStorage) -> None:
        self._file.seek(offset)
        self._file.readinto(_memory(storage))

    def close(self) -> None:
        self._file.close()


def _memory(storage: torch.UntypedStorage) -> memoryview:
    # Not `Tensor.numpy`, after which a storage can never be resized.
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))


def _bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class HostStore:
    """Host memory in which a GPU's offloaded bytes wait.

    Pinning is slow, so pages are kept. torch rounds their size up to a power of two.
    """

    def __init__(self, pinned: bool, page_bytes: int = 2**27) -> None:
        self._pinned, self._page_bytes = pinned, page_bytes
        self._pages: list[torch.Tensor] = []

    def write(self, offset: int, storage: torch.UntypedStorage) -> None:
        for host, device in self._pairs(offset, storage):
            host.copy_(device)

    def read(self, offset: int, storage: torch.UntypedStorage) -> None:
        for host, device in self._pairs(offset, storage):
            device.copy_(host)

    def close(self) -> None:
        self._pages.clear()

    def _pairs(self, offset: int, storage: torch.UntypedStorage) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        rest = _bytes(storage)
        while len(rest):
            page, start = divmod(offset, self._page_bytes)
            while page >= len(self._pages):
                self._pages.append(torch.empty(self._page_bytes, dtype=torch.uint8, pin_memory=self._pinned))
            host = self._pages[page][start : start + len(rest)]
            yield host, rest[: len(host)]
            rest, offset = rest[len(host) :], offset + len(host)


class Offloader:
    """The tensors that are off a device, and the store that holds them.

    Both ways of emptying tensors return the bytes freed, and pass over what is empty already.
    """

    def __init__(self, store: FileStore | HostStore) -> None:
        self._store = store
        self._away: list[tuple[torch.UntypedStorage, int, int | None]] = []  # Storage, size, offset in the store.
        self._stored = 0

    def move(self, tensors: Iterable[torch.Tensor]) -> int:
        start = self._stored
        for storage in _filled(tensors):
            self._store.write(self._stored, storage)
            self._away.append((storage, storage.nbytes(), self._stored))
            self._stored += storage.nbytes()
            storage.resize_(0)
        return self._stored - start

    def discard(self, tensors: Iterable[torch.Tensor]) -> int:
        """`restore` gives these their memory back, as zeros."""
        freed = 0
        for storage in _filled(tensors):
            self._away.append((storage, storage.nbytes(), None))
            freed += storage.nbytes()
            storage.resize_(0)
        return freed

    def restore(self) -> None:
        while self._away:
            storage, size, offset = self._away[-1]
            storage.resize_(size)
            if offset is None:
                _bytes(storage).zero_()  # Untouched pages are not resident, and the next offload would seem to fail.
            else:
                self._store.read(offset, storage)
            self._away.pop()
        self._stored = 0

    def close(self) -> None:
        self._away.clear()
        self._store.close()


def _filled(tensors: Iterable[torch.Tensor]) -> Iterator[torch.UntypedStorage]:
    """Lazy, so that a storage with many views is seen to be empty after the first."""
    return (tensor.untyped_storage() for tensor in tensors if tensor.untyped_storage().nbytes())
