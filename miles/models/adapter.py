"""A low-rank adapter: for some of a layer's matrices, factors A and B, so that each acts as `W + scale * B @ A`.

Modules have the names that transformers 5 gives them in memory, relative to their layer, which PEFT's targets refer to.
A layer's experts are two modules. Each expert has its own factors, and its gate and up projections share an A.
"""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from miles.models.layers import Layer
from miles.models.weights import Weight

GATES_AND_UPS, DOWNS = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"


@dataclass(frozen=True)
class Adapter:
    """An adapter without its numbers."""

    rank: int
    alpha: float
    rslora: bool
    modules: tuple[frozenset[str], ...]  # For each layer.
    folder: Path | None = None  # What it starts from. Without one, A is random and B is zero.
    base: str | None = None  # The model as the user named it, and its commit on the hub.
    base_revision: str | None = None

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)


class Factors(NamedTuple):
    """A weight of the model, and those of its adapter. The weights of one module have the same `a`."""

    module: str
    base: Weight
    a: Weight
    b: Weight


def module_of(weight: Weight) -> str | None:
    """None unless it is the matrix of a linear layer. A router is not one."""
    if len(weight.shape) != 2 or not weight.megatron.endswith(".weight"):
        return None
    if weight.expert:
        return DOWNS if weight.split else GATES_AND_UPS
    return weight.tensor.removesuffix(".weight")


@functools.cache
def modules_of(layer: Layer) -> frozenset[str]:
    return frozenset(filter(None, map(module_of, layer.weights())))


@functools.cache
def layer_factors(layer: Layer, modules: frozenset[str], rank: int, ep: int, ep_rank: int) -> tuple[Factors, ...]:
    """Tensor parallelism divides the factor on the side on which it divides the weight. The other is whole."""
    found = []
    for base in layer.weights(ep, ep_rank):
        if (module := module_of(base)) and module in modules:
            (rows, columns), owner = base.shape, base.megatron.removesuffix(".weight")
            stem = f"{base.hf.rsplit('.', 2)[0]}.{module.rpartition('.')[2]}" if base.expert else module
            a_split, b_split = (base.split if base.split == side else None for side in (1, 0))
            in_engine = base.sglang.removesuffix(".weight")
            a = Weight(f"{stem}.lora_A", f"{owner}.lora_a", f"{in_engine}.lora_a", (rank, columns), a_split)
            b = Weight(f"{base.hf}.lora_B", f"{owner}.lora_b", f"{in_engine}.lora_b", (rows, rank), b_split)
            a, b = a._replace(expert=base.expert), b._replace(expert=base.expert, most_parts=base.most_parts)
            found.append(Factors(module, base, a, b))
    return tuple(found)


def factor_weights(factors: tuple[Factors, ...]) -> tuple[Weight, ...]:
    """Each once."""
    return tuple(dict.fromkeys(weight for each in factors for weight in (each.a, each.b)))
