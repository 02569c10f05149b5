"""What travels from the trainer to the engines."""

import functools
from dataclasses import dataclass

from miles.engine.slots import in_slot
from miles.models import ModelSpec
from miles.models.weights import HfTensor, hf_tensors
from miles.trainer.spec import DTYPE_BYTES


@dataclass(frozen=True)
class WeightSet:
    """The tensors that make up a version, in the order in which they are sent, and the model's type.

    An engine reads the `frozen` ones from the model's folder. They are never sent, but they are proven too.
    """

    tensors: tuple[HfTensor, ...]
    dtype: str
    frozen: tuple[HfTensor, ...] = ()
    slot: int | None = None  # Of an adapter in engines that hold several.

    @classmethod
    def of(cls, model: ModelSpec, dtype: str, slot: int | None = None) -> "WeightSet":
        """For an engine that serves this model: its adapter alone, if it has one."""
        whole = tuple(model.tensors().values())  # A frozen tower too: an engine that wakes has no weights at all.
        if not model.adapter:
            return cls(whole, dtype)
        own = (each._replace(name=in_slot(each.name, slot)) for each in hf_tensors(model.saved_weights()).values())
        return cls(tuple(own), dtype, whole, slot)

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset(tensor.name for tensor in self.tensors)

    @property
    def nbytes(self) -> int:
        return sum(tensor.size * DTYPE_BYTES[tensor.dtype(self.dtype)] for tensor in self.tensors)
