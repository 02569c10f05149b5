"""What a plan assumes of a CPU and of a GPU."""

from dataclasses import dataclass

_GIB = 1 << 30


@dataclass(frozen=True)
class Assumed:
    """What a plan assumes of a kind of device.

    The overheads are a process's imports on a CPU, and its context, kernels and graphs on a GPU.
    """

    microbatch: int
    longest_prompt: int
    max_running: int
    states_per_request: int  # SGLang 0.5.23 runs one request for so many slots of recurrent state.
    trainer_overhead: float
    engine_overhead: float
    group_overhead: float = 0  # The buffers of one group of collectives, on each of its devices.
    has_own_memory: bool = False  # Otherwise a node's devices share the host's.


ASSUMED = {
    "cpu": Assumed(1536, 8192, 128, 3, 0.7 * _GIB, 1.0 * _GIB),
    "cuda": Assumed(16384, 32768, 256, 5, 2.0 * _GIB, 4.0 * _GIB, 0.5 * _GIB, has_own_memory=True),
}
