"""Splits a weight set into bounded buckets, each of which travels as one flat buffer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from miles.trainer.spec import DTYPE_BYTES
from miles.weights.weight_set import WeightSet


@dataclass(frozen=True)
class Bucket:
    """Tensors that lie end to end in one buffer. `owner` is the trainer rank that keeps them in host memory."""

    shapes: dict[str, tuple[int, ...]]
    dtype: str
    owner: int

    @property
    def nbytes(self) -> int:
        return sum(map(math.prod, self.shapes.values())) * DTYPE_BYTES[self.dtype]

    def spans(self) -> Iterator[tuple[str, tuple[int, ...], int, int]]:
        """Each tensor's name, shape, and first and last-plus-one byte."""
        end = 0
        for name, shape in self.shapes.items():
            start, end = end, end + math.prod(shape) * DTYPE_BYTES[self.dtype]
            yield name, shape, start, end


def bucket_limit(mib: float | None, total_bytes: int) -> int:
    """The driver calls every rank and engine for each bucket, so by default a larger model gets larger ones."""
    return int(mib * 2**20) if mib else max(256 << 20, min(2 << 30, total_bytes // 32))


def plan_buckets(weights: WeightSet, mib: float | None, ranks: int) -> list[Bucket]:
    """`mib` is `weights.bucket_mib`. A tensor above the limit gets a bucket of its own."""
    contents: list[dict[str, tuple[int, ...]]] = []
    limit, room = bucket_limit(mib, weights.nbytes), 0
    for weight in weights.weights:
        size = weight.size * DTYPE_BYTES[weights.dtype]
        if size > room:
            contents.append({})
            room = limit
        contents[-1][weight.hf] = weight.shape
        room -= size
    return [Bucket(shapes, weights.dtype, index % ranks) for index, shapes in enumerate(contents)]
