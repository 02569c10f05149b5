"""What travels from the trainer to the engines."""

import functools
from dataclasses import dataclass

from miles.models import ModelSpec
from miles.models.layers import Weight
from miles.trainer.spec import DTYPE_BYTES


@dataclass(frozen=True)
class WeightSet:
    """The tensors that a version changes, in the order in which they are sent, and their type."""

    weights: tuple[Weight, ...]
    dtype: str

    @classmethod
    def whole(cls, model: ModelSpec, dtype: str) -> "WeightSet":
        return cls(tuple(model.weights(range(model.num_layers))), dtype)

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset(weight.hf for weight in self.weights)

    @property
    def nbytes(self) -> int:
        return sum(weight.size for weight in self.weights) * DTYPE_BYTES[self.dtype]
