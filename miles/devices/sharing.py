"""Lets another process map a tensor: through shared memory, or CUDA IPC."""

import base64
import functools
import io
import subprocess
from multiprocessing.reduction import ForkingPickler
from typing import IO, Any

import torch
from torch.multiprocessing import reductions

_DEVICE_ARGUMENT = 6  # Of torch's rebuild_cuda_tensor.


def shared_buffer(nbytes: int, device: torch.device) -> torch.Tensor:
    if device.type != "cpu":
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    # The default strategy passes file descriptors, which only a process with our authkey can fetch.
    torch.multiprocessing.set_sharing_strategy("file_system")
    sweeper = _sweeper()
    # Not share_memory_(), which would copy the uninitialised contents.
    storage = torch.UntypedStorage._new_shared(nbytes)
    sweeper.write(b"/dev/shm" + storage._share_filename_cpu_()[1] + b"\0")
    return torch.empty(0, dtype=torch.uint8).set_(storage)


@functools.cache
def _sweeper() -> IO[bytes]:
    """Removes the files whose names are written to it, once this process has ended and so closed the pipe.

    torch has a process for that, but Ray kills a dead worker's children and its process group. This one is in neither.
    """
    command = ["setsid", "--fork", "xargs", "-0", "rm", "-f", "--"]
    process = subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    process.wait()
    assert process.stdin
    return process.stdin


def allow_readings(shared: torch.Tensor, count: int) -> None:
    """Lets a handle to host memory be read `count` more times: each reader drops a reference, and the last unlinks."""
    storage = shared.untyped_storage()
    for _ in range(count):
        storage._shared_incref()


def finish_queued_work() -> None:
    """Only on the current stream: a broadcast to a dead engine may be stuck on another."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()


def release_shared(device: torch.device) -> None:
    """Frees the device memory of buffers that other processes have mapped and let go."""
    if device.type == "cuda":
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()


class _Pickler(ForkingPickler):
    """A pickler that writes tensors as handles to their memory, and names a GPU by its UUID."""

    def reducer_override(self, value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and value.is_cuda):
            return NotImplemented
        # The engine numbers its GPUs differently. SGLang 0.5.23 patches torch to take a UUID for the index.
        rebuild, arguments = reductions.reduce_tensor(value)
        uuid = str(torch.cuda.get_device_properties(value.device).uuid)
        return rebuild, (*arguments[:_DEVICE_ARGUMENT], uuid, *arguments[_DEVICE_ARGUMENT + 1 :])


def serialize(value: Any) -> str:
    """Handles to the tensors in `value`, for one reader: each holds a reference that its reader drops."""
    finish_queued_work()
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return base64.b64encode(buffer.getvalue()).decode()
