"""What a trainer rank needs from its device."""

import abc
import contextlib
import ctypes
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from miles.devices import megatron_cpu
from miles.devices.attention import FlashKernel, MaskedKernel
from miles.devices.cpu_attention import CpuKernel
from miles.devices.delta_check import DeltaUse, choose_delta_kernel
from miles.devices.flash import AttentionUse, choose_flash
from miles.devices.kernels.plain import Kernels
from miles.devices.offload import FileStore, HostStore, Offloader

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_AMPERE = 8  # The first generation with bfloat16 and FlashAttention.
# SGLang installs these, and megatron-core 0.16.1 imports them if it can. Our layers use none, and without a driver
# they raise errors that Megatron does not expect.
_UNUSED_KERNELS = ("deep_ep", "flash_attn", "flash_mla", "flashinfer")
# fla-core 0.6.2 loads this compiler if it can, for a kernel that a gated delta net does not call.
_UNUSED_BY_FLA = ("tilelang",)

Use = AttentionUse | DeltaUse


class Device(abc.ABC):
    """The device of one trainer rank: its kernels, its memory, and where it offloads to."""

    torch_device: torch.device
    backend: str  # Of torch.distributed.

    @abc.abstractmethod
    def kernels(self, dtype: str, uses: Sequence[Use], attention: str = "auto") -> Kernels:
        """The fastest for a model, and `trainer.attention`. Call it once Megatron is imported."""

    def upload(self, tensor: Tensor) -> Tensor:
        """A host tensor on this device, without a wait for the work that is queued there."""
        return tensor

    @contextlib.contextmanager
    def pinned(self, buffers: Iterable[Tensor]) -> Iterator[None]:
        """Inside, the device copies to these host buffers at full speed, while the host goes on."""
        yield

    @abc.abstractmethod
    def synchronize(self) -> None: ...

    @abc.abstractmethod
    def empty_cache(self) -> None:
        """Gives freed memory back to the system."""

    @abc.abstractmethod
    def resident_bytes(self) -> int:
        """The device's memory that this process holds."""

    @abc.abstractmethod
    def restart_peak(self) -> None: ...

    @abc.abstractmethod
    def peak_bytes(self) -> int:
        """The most that this process has added to what it held at `restart_peak`."""

    @abc.abstractmethod
    def offloader(self, scratch: Path) -> Offloader: ...


class Cpu(Device):
    """The host's cores and memory, as a rank's device."""

    torch_device = torch.device("cpu")
    backend = "gloo"

    def __init__(self) -> None:
        megatron_cpu.install()
        self._libc = ctypes.CDLL(None)
        # By default glibc unmaps activations as they are freed, and every step faults their pages in again.
        self._libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        self._libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)

    def kernels(self, dtype: str, uses: Sequence[Use], attention: str = "auto") -> Kernels:
        return Kernels(CpuKernel())

    def synchronize(self) -> None:
        pass

    def empty_cache(self) -> None:
        self._libc.malloc_trim(0)

    def resident_bytes(self) -> int:
        return _process_bytes("RssAnon") + _process_bytes("VmSwap")

    def restart_peak(self) -> None:
        self.empty_cache()
        Path("/proc/self/clear_refs").write_text("5")
        self._floor = _process_bytes("VmRSS")

    def peak_bytes(self) -> int:
        return _process_bytes("VmHWM") - self._floor

    def offloader(self, scratch: Path) -> Offloader:
        return Offloader(FileStore(scratch))


def _process_bytes(field: str) -> int:
    sizes = re.findall(rf"^{field}:\s+(\d+) kB", Path("/proc/self/status").read_text("latin-1"), re.MULTILINE)
    return 1024 * sum(map(int, sizes))


class Cuda(Device):
    """One NVIDIA GPU."""

    backend = "nccl"
    generation: int  # The major number of its compute capability.

    def __init__(self) -> None:
        # Megatron orders its tensor-parallel collectives before the products that they overlap with this.
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
        self.torch_device = torch.device("cuda", int(os.environ.get("MILES_CUDA_DEVICE", "0")))
        torch.cuda.set_device(self.torch_device)
        self.generation = torch.cuda.get_device_capability(self.torch_device)[0]
        # cuDNN builds a plan for every shape that it meets, and hardly two blocks of a trie have the same.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def kernels(self, dtype: str, uses: Sequence[Use], attention: str = "auto") -> Kernels:
        if dtype != "bfloat16" or self.generation < _AMPERE:
            return Kernels(MaskedKernel(1024))
        from miles.devices.kernels.fused import FusedKernels

        return FusedKernels(
            self._attention([use for use in uses if isinstance(use, AttentionUse)], attention),
            choose_delta_kernel(self.torch_device, [use for use in uses if isinstance(use, DeltaUse)]),
        )

    def _attention(self, uses: Sequence[AttentionUse], attention: str) -> MaskedKernel | FlashKernel:
        if attention == "sdpa" or any(use.head_dim % 8 or use.head_dim > 256 for use in uses):
            return MaskedKernel(1024)
        chosen = choose_flash(self.torch_device, self.generation, uses, attention == "auto")
        print(f"Attention runs on {chosen}.", flush=True)
        return FlashKernel()

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory().to(self.torch_device, non_blocking=True)

    @contextlib.contextmanager
    def pinned(self, buffers: Iterable[Tensor]) -> Iterator[None]:
        """They are shared memory, which torch cannot allocate pinned."""
        runtime = torch.cuda.cudart()
        with contextlib.ExitStack() as stack:
            for buffer in buffers:
                if failure := int(runtime.cudaHostRegister(buffer.data_ptr(), buffer.nbytes, 0)):
                    print(f"The weights' host copy cannot be pinned (CUDA error {failure}), so syncs are slower.")
                    with contextlib.suppress(RuntimeError):  # The next launch reports that error, and so clears it.
                        torch.ones(1, device=self.torch_device)
                    break
                stack.callback(runtime.cudaHostUnregister, buffer.data_ptr())
            yield

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def resident_bytes(self) -> int:
        return torch.cuda.memory_reserved(self.torch_device)

    def restart_peak(self) -> None:
        self.empty_cache()
        torch.cuda.reset_peak_memory_stats(self.torch_device)
        self._floor = self.resident_bytes()

    def peak_bytes(self) -> int:
        """Of what is allocated. The cache around it grows for as long as the device has room."""
        return torch.cuda.max_memory_allocated(self.torch_device) - self._floor

    def offloader(self, scratch: Path) -> Offloader:
        return Offloader(HostStore(pinned=True))


def open_device(kind: str) -> Device:
    """Prepares this process for "cpu" or "cuda". Call it before Megatron is imported."""
    for name in _UNUSED_KERNELS + _UNUSED_BY_FLA:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]  # Importing it then raises ImportError.
    return Cuda() if kind == "cuda" else Cpu()


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator: can't" in str(error)
