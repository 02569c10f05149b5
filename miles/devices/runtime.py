"""What a trainer rank needs from its device."""

import abc
import ctypes
import os
import re
import sys
from pathlib import Path

import torch

from miles.devices import megatron_cpu
from miles.devices.attention import CpuKernel, Kernel
from miles.devices.offload import FileStore, HostStore, Offloader

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
# SGLang installs these, and megatron-core 0.16.1 imports them if it can. Our layers use none, and without a driver
# they raise errors that Megatron does not expect.
_UNUSED_KERNELS = ("deep_ep", "flash_attn", "flash_mla", "flashinfer")


class Device(abc.ABC):
    torch_device: torch.device
    backend: str  # Of torch.distributed.
    attention: Kernel
    fuses_norm: bool  # Whether torch has one kernel for an RMS norm.
    head_tile: int  # Logits in one matrix product of the LM head.

    @abc.abstractmethod
    def synchronize(self) -> None: ...

    @abc.abstractmethod
    def empty_cache(self) -> None:
        """Gives freed memory back to the system."""

    @abc.abstractmethod
    def resident_bytes(self) -> int:
        """The device's memory that this process holds."""

    @abc.abstractmethod
    def offloader(self, scratch: Path) -> Offloader: ...


class Cpu(Device):
    torch_device = torch.device("cpu")
    backend = "gloo"
    attention = CpuKernel(128)
    fuses_norm = False
    head_tile = 2**21

    def __init__(self) -> None:
        megatron_cpu.install()
        self._libc = ctypes.CDLL(None)
        # By default glibc unmaps activations as they are freed, and every step faults their pages in again.
        self._libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        self._libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)

    def synchronize(self) -> None:
        pass

    def empty_cache(self) -> None:
        self._libc.malloc_trim(0)

    def resident_bytes(self) -> int:
        sizes = re.findall(rb"^(?:RssAnon|VmSwap):\s+(\d+) kB", Path("/proc/self/status").read_bytes(), re.MULTILINE)
        return 1024 * sum(map(int, sizes))

    def offloader(self, scratch: Path) -> Offloader:
        return Offloader(FileStore(scratch))


class Cuda(Device):
    backend = "nccl"
    attention = Kernel(1024)
    fuses_norm = True
    head_tile = 2**26

    def __init__(self) -> None:
        # Megatron orders its tensor-parallel collectives before the products that they overlap with this.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        self.torch_device = torch.device("cuda", int(os.environ.get("MILES_CUDA_DEVICE", "0")))
        torch.cuda.set_device(self.torch_device)
        # cuDNN builds a plan for every shape that it meets, and hardly two blocks of a trie have the same.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def resident_bytes(self) -> int:
        return torch.cuda.memory_reserved(self.torch_device)

    def offloader(self, scratch: Path) -> Offloader:
        return Offloader(HostStore(pinned=True))


def open_device(kind: str) -> Device:
    """Prepares this process for "cpu" or "cuda". Call it before Megatron is imported."""
    for name in _UNUSED_KERNELS:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]  # Importing it then raises ImportError.
    return Cuda() if kind == "cuda" else Cpu()


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator: can't" in str(error)
