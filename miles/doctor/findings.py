"""What a check reports. One that fails does not stop the others."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass

from miles.errors import Interrupted, MilesError

# What a failure's text suggests. The first match wins.
_ADVICE = {
    "was to release": "Reinstall torch_memory_saver, or train with placement.offload=never.",
    "NCCL": "A collective failed. Export NCCL_DEBUG=INFO and NCCL_SOCKET_IFNAME, and name both in run.env.",
    "cudaIpc": "CUDA IPC failed. Give the container --ipc=host, or train with weights.transport=disk.",
    "broadcast": "Open the ports between the nodes, or train with weights.transport=disk.",
    "triton": "A Triton kernel failed. With model.dtype=float32, the trainer uses none of its own.",
    "CUDA": "Check that the NVIDIA driver is new enough for torch's CUDA, or train with run.device=cpu.",
}


@dataclass(frozen=True)
class Finding:
    """The outcome of one check."""

    check: str
    passed: bool
    text: str

    def __str__(self) -> str:
        if self.passed:
            return f"ok      {self.check}: {self.text}"
        advice = [text for sign, text in _ADVICE.items() if sign in self.text][:1]
        return "\n        ".join([f"FAILED  {self.check}: {self.text}", *advice])


def attempt(check: str, work: Callable[[], str]) -> Finding:
    """`work` says what it found, or raises."""
    try:
        return Finding(check, True, work())
    except Interrupted:
        raise
    except MilesError as error:
        return Finding(check, False, str(error))
    except Exception:
        return Finding(check, False, traceback.format_exc().rstrip())


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise MilesError(otherwise)
