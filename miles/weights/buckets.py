"""Splits a weight set into bounded buckets, each of which travels as one flat buffer."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from miles.engine.sglang_hooks import DELTA_GAPS
from miles.models.weights import HfTensor
from miles.trainer.spec import DTYPE_BYTES
from miles.weights.weight_set import WeightSet


@dataclass(frozen=True)
class Bucket:
    """Tensors that lie end to end in one buffer. `owner` is the trainer rank that keeps them in host memory.

    The last ones are `patched`: a delta has only their changed elements. They are of one type.
    """

    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, str]
    owner: int
    patched: tuple[str, ...] = ()

    @functools.cached_property
    def nbytes(self) -> int:
        return max(end for *_, end in self.spans())

    @functools.cached_property
    def patched_start(self) -> int:
        return next(start for name, _, _, start, _ in self.spans() if name == self.patched[0])

    def as_delta(self, nbytes: int) -> "Bucket":
        """How a delta of this size is laid out: the patched tensors are empty, and two vectors follow them.

        One has the new values. The other has each one's distance from the one before, in the bits of an int16.
        """
        dtype = self.dtypes[self.patched[0]]
        count = (nbytes - self.patched_start) // (DTYPE_BYTES[dtype] + 2)
        shapes = self.shapes | dict.fromkeys(self.patched, (0,)) | {"delta.values": (count,), DELTA_GAPS: (count,)}
        return Bucket(shapes, self.dtypes | {"delta.values": dtype, DELTA_GAPS: "bfloat16"}, self.owner)

    def spans(self) -> Iterator[tuple[str, tuple[int, ...], str, int, int]]:
        """Each tensor's name, shape, type, and first and last-plus-one byte."""
        end = 0
        for name, shape in self.shapes.items():
            start, end = end, end + math.prod(shape) * DTYPE_BYTES[self.dtypes[name]]
            yield name, shape, self.dtypes[name], start, end


def bucket_limit(mib: float | None, total_bytes: int) -> int:
    """The driver calls every rank and engine for each bucket, so by default a larger model gets larger ones."""
    return int(mib * 2**20) if mib else max(256 << 20, min(2 << 30, total_bytes // 32))


def plan_buckets(weights: WeightSet, mib: float | None, ranks: int) -> list[Bucket]:
    """`mib` is `weights.bucket_mib`. A tensor above the limit gets a bucket of its own."""
    contents: list[list[HfTensor]] = []
    limit, room, is_bound = bucket_limit(mib, weights.nbytes), 0, False
    for tensor in weights.tensors:
        size = tensor.size * DTYPE_BYTES[tensor.dtype(weights.dtype)]
        if size > room and not is_bound:
            contents.append([])
            room = limit
        contents[-1].append(tensor)
        room, is_bound = room - size, tensor.weights[0].with_next
    return [_bucket(tensors, weights.dtype, index % ranks) for index, tensors in enumerate(contents)]


def _bucket(tensors: list[HfTensor], dtype: str, owner: int) -> Bucket:
    """The widest type goes first, so that every tensor is aligned."""
    tensors = sorted(tensors, key=lambda each: (-DTYPE_BYTES[each.dtype(dtype)], _is_patched(each)))
    shapes, dtypes = {each.name: each.shape for each in tensors}, {each.name: each.dtype(dtype) for each in tensors}
    return Bucket(shapes, dtypes, owner, tuple(each.name for each in tensors if _is_patched(each)))


def _is_patched(tensor: HfTensor) -> bool:
    return tensor.is_only_copied and not tensor.weights[0].float32
