"""Copies a model's weights. On a CPU, torch's stores first read the memory they overwrite: half as much again."""

from collections.abc import Sequence

import torch
from torch import Tensor

from miles.devices.jit import LINE, Ints, Kernel, Program

_LINE_BYTES = 4 * LINE
_LEAST = 2**18  # Fewer bytes are better left in the cache.
_PART = 2**21  # Bytes that a thread takes at once.


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """No source shares memory with a target."""
    parts, others = [], []
    for target, source in zip(targets, sources, strict=True):
        if _can_stream(target, source):
            read, written, size = source.data_ptr(), target.data_ptr(), target.nbytes
            parts += [(read + at, written + at, min(_PART, size - at) // _LINE_BYTES) for at in range(0, size, _PART)]
        else:
            others.append((target, source))
    if parts:  # In one launch, or the threads would fall asleep between tensors.
        _stream(len(parts), torch.tensor(parts, device="cpu"))
    if others:
        torch._foreach_copy_([target for target, _ in others], [source for _, source in others])


def _can_stream(target: Tensor, source: Tensor) -> bool:
    return (
        target.is_cpu
        and source.is_cpu
        and target.nbytes >= _LEAST
        and target.nbytes % _LINE_BYTES == target.data_ptr() % _LINE_BYTES == source.data_ptr() % 4 == 0
        and (target.dtype, target.shape) == (source.dtype, source.shape)
        and target.is_contiguous()
        and source.is_contiguous()
    )


@Kernel
def _stream(program: Program, parts: Ints) -> None:
    """A part is two addresses and a number of lines. Floats are only moved, so any type keeps its bits."""
    source, target, lines = (parts[program.part * 3 + column] for column in range(3))
    with program.loop(0, lines * LINE, LINE) as at:
        (target.as_address() + at).store_past_cache((source.as_address() + at).load(LINE))
