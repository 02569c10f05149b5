"""What travels from the trainer to the engines."""

import functools
from dataclasses import dataclass

from miles.models import ModelSpec
from miles.models.weights import HfTensor
from miles.trainer.spec import DTYPE_BYTES


@dataclass(frozen=True)
class WeightSet:
    """The tensors that make up a version, in the order in which they are sent, and the model's type."""

    tensors: tuple[HfTensor, ...]
    dtype: str

    @classmethod
    def whole(cls, model: ModelSpec, dtype: str) -> "WeightSet":
        return cls(tuple(model.tensors().values()), dtype)

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset(tensor.name for tensor in self.tensors)

    @property
    def nbytes(self) -> int:
        return sum(tensor.size * DTYPE_BYTES[tensor.dtype(self.dtype)] for tensor in self.tensors)
