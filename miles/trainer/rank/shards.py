"""Which part of which weight each of a rank's parameters holds."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor

from miles.models import ModelSpec
from miles.models.folder import read_headers
from miles.models.spec import MEGATRON_HEAD
from miles.models.weights import Weight
from miles.trainer.rank.published import FolderReader


@dataclass(frozen=True)
class Box:
    """A block of a weight."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.shape, strict=True))


@dataclass(frozen=True)
class Shard:
    """A box of the weight `name`, which lies from element `start` of the flattened Megatron parameter."""

    name: str
    box: Box
    parameter: str
    start: int
    expert: bool
    is_copy: bool  # Another tensor- or pipeline-parallel rank has the same box, and speaks for it.

    def view(self, parameter: Tensor) -> Tensor:
        return parameter.detach().view(-1)[self.start : self.start + self.box.size].view(self.box.shape)

    def within(self, flat: Tensor, start: int) -> Iterator[tuple[Box, Tensor]]:
        """This shard's part of `flat`, which stands for the parameter's elements from `start`.

        That can begin and end in the middle of a row, so it takes up to three boxes.
        """
        first, stop = max(start - self.start, 0), min(start + len(flat) - self.start, self.box.size)
        width = math.prod(self.box.shape[1:])
        while first < stop:
            row, column = divmod(first, width)
            whole_rows = 0 if column else (stop - first) // width
            shape = (whole_rows, width) if whole_rows else (1, min(width - column, stop - first))
            offset = tuple(map(sum, zip(self.box.offset, (row, column), strict=False)))
            box, at = Box(offset, shape[: len(offset)]), self.start + first - start
            yield box, flat.detach()[at : at + box.size].view(box.shape)
            first += box.size


def rank_shards(weights: Iterable[Weight], tp: int, tp_rank: int, is_tied: bool = False) -> list[Shard]:
    """From those of the rank's stage and experts. `is_tied` says that an LM head among them is the embedding's copy."""
    shards = []
    filled: Counter[str] = Counter()
    for weight in weights:
        offset, shape = [0] * len(weight.shape), list(weight.shape)
        if weight.split is not None:
            each = -(-shape[weight.split] // tp)  # Only a vocabulary can leave the last rank short.
            offset[weight.split] = min(each * tp_rank, shape[weight.split])
            shape[weight.split] = min(each, shape[weight.split] - offset[weight.split])
        is_copy = (weight.split is None and tp_rank > 0) or (is_tied and weight.megatron == MEGATRON_HEAD)
        box = Box(tuple(offset), tuple(shape))
        shards.append(Shard(weight.hf, box, weight.megatron, filled[weight.megatron], weight.expert, is_copy))
        filled[weight.megatron] += box.size
    return shards


def read_weights(model: ModelSpec, shards: list[Shard], parameters: dict[str, Tensor]) -> None:
    """Fills the parameters from the model's folder."""
    if not shards:
        return
    reader = FolderReader(read_headers(model), model.quantization)
    weights = {weight.hf: weight for weight in model.all_weights()}
    for shard in shards:
        reader.read(weights[shard.name], shard.box.slices, shard.view(parameters[shard.parameter]))
