"""A CPU counterpart of torch_memory_saver.

Pausing a tag hands its pages back to the kernel and keeps the addresses, so tensors and views stay valid objects.
As on a GPU, the contents are lost, and touching them while paused kills the process.
"""

import contextlib
import ctypes
import mmap
import weakref
from collections import defaultdict
from contextlib import AbstractContextManager
from typing import Any

import torch
from sglang.srt.utils.torch_memory_saver_adapter import TorchMemorySaverAdapter
from torch.utils._python_dispatch import TorchDispatchMode

_libc = ctypes.CDLL(None, use_errno=True)
_PROT_NONE = 0


def _on_pages(call: Any, storage: torch.UntypedStorage, flag: int) -> None:
    """Applies madvise or mprotect to the pages that lie wholly inside the storage."""
    start = -(-storage.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (storage.data_ptr() + storage.nbytes()) // mmap.PAGESIZE * mmap.PAGESIZE
    if end > start and call(ctypes.c_void_p(start), ctypes.c_size_t(end - start), flag):
        raise OSError(ctypes.get_errno(), f"{call.__name__} failed")


class _RecordAllocations(TorchDispatchMode):
    """A mode of torch's in which each new storage is noted."""

    def __init__(self, storages: weakref.WeakSet[torch.UntypedStorage]) -> None:
        super().__init__()
        self.storages = storages

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        fresh = all(result.alias_info is None for result in func._schema.returns)
        if fresh and isinstance(out, torch.Tensor) and out.device.type == "cpu":
            self.storages.add(out.untyped_storage())
        return out


class CpuMemorySaver(TorchMemorySaverAdapter):
    """A memory saver that frees and restores the host pages of tensors, by tag."""

    enabled = True

    def __init__(self) -> None:
        self._storages: dict[str, weakref.WeakSet[torch.UntypedStorage]] = defaultdict(weakref.WeakSet)
        self._paused: dict[str, list[torch.UntypedStorage]] = {}

    def region(self, tag: str, enable_cpu_backup: bool = False) -> AbstractContextManager[Any]:
        # A backup in host memory is where the data already is.
        return contextlib.nullcontext() if enable_cpu_backup else _RecordAllocations(self._storages[tag])

    def pause(self, tag: str) -> None:
        # Strong references: the allocator must not reuse protected pages.
        self._paused[tag] = list(self._storages[tag])
        for storage in self._paused[tag]:
            _on_pages(_libc.madvise, storage, mmap.MADV_DONTNEED)
            _on_pages(_libc.mprotect, storage, _PROT_NONE)

    def resume(self, tag: str) -> None:
        for storage in self._paused.pop(tag, ()):
            _on_pages(_libc.mprotect, storage, mmap.PROT_READ | mmap.PROT_WRITE)
            ctypes.memset(storage.data_ptr(), 0, storage.nbytes())  # Takes the pages now, as a GPU would.

    def configure_subprocess(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def cuda_graph(self, **_: Any) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def disable(self) -> AbstractContextManager[None]:
        return contextlib.nullcontext()
