"""A model's numbers: the weights that the trainer holds, and the tensors of a Hugging Face folder that they lie in."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

ALL = 2**30  # As `most_parts`: more than an engine has ranks.


class Place(NamedTuple):
    """Where a weight lies in a tensor that holds several: `tensor[expert][rows]`, transposed first if `transposed`."""

    tensor: str
    shape: tuple[int, ...]
    rows: range
    expert: int | None = None
    transposed: bool = False


class Weight(NamedTuple):
    """A matrix or a vector, with the parameters of Megatron and of SGLang that hold it.

    `hf` names it in our checkpoints. Without a `place`, it is also the whole of that tensor in a Hugging Face folder.
    Weights that name one Megatron parameter are stacked in it, in their order.
    """

    hf: str
    megatron: str
    sglang: str
    shape: tuple[int, ...]
    split: int | None = None  # The dimension that the trainer's tensor parallelism divides.
    most_parts: int | None = None  # That an engine divides it into, where that does not follow from `split`.
    expert: bool = False
    place: Place | None = None
    float32: bool = False  # Whatever the model's type.
    with_next: bool = False  # SGLang loads it only together with the weight after it.
    has_derived: bool = False  # A matrix from which SGLang computes other tensors as it loads it.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def tensor(self) -> str:
        return self.place.tensor if self.place else self.hf

    def engine_copies(self, tp: int) -> int:
        """How many of an engine's ranks hold each element."""
        return max(1, tp // (self.most_parts or (1 if self.split is None else ALL)))

    def under(self, hf: str, megatron: str, sglang: str) -> "Weight":
        """With a prefix on each of its names."""
        place = self.place and self.place._replace(tensor=hf + self.place.tensor)
        return self._replace(
            hf=hf + self.hf, megatron=megatron + self.megatron, sglang=sglang + self.sglang, place=place
        )


class HfTensor(NamedTuple):
    """A tensor as its family publishes it, and the weights that make it up. An engine treats those alike."""

    name: str
    shape: tuple[int, ...]
    weights: tuple[Weight, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_only_copied(self) -> bool:
        """Whether SGLang is known to compute nothing from it as it loads it. From some vectors, it does."""
        return len(self.shape) > 1 and not self.weights[0].has_derived

    def dtype(self, of_model: str) -> str:
        return "float32" if self.weights[0].float32 else of_model


def hf_tensors(weights: Iterable[Weight]) -> dict[str, HfTensor]:
    parts: dict[str, list[Weight]] = {}
    for weight in weights:
        parts.setdefault(weight.tensor, []).append(weight)
    return {name: HfTensor(name, (own[0].place or own[0]).shape, tuple(own)) for name, own in parts.items()}


def plain(name: str, megatron: str, *shape: int, split: int | None = None) -> Weight:
    """One that SGLang holds by itself, under its own name."""
    return Weight(name, megatron, name, shape, split)


def norm_weight(hf: str, megatron: str, size: int) -> Weight:
    return plain(f"{hf}.weight", f"{megatron}.weight", size)


def in_parts(whole: Weight, rows: dict[str, int], shape: tuple[int, ...] | None = None) -> Iterator[Weight]:
    """Its named blocks of rows, for tensor parallelism to divide each. `shape` is the tensor's, if it has more axes."""
    start = 0
    for part, count in rows.items():
        place = Place(whole.hf, shape or whole.shape, range(start, start := start + count))
        yield whole._replace(hf=f"{whole.hf}.{part}", shape=(count, *whole.shape[1:]), place=place)
