"""An adapter's factors in the tensors of a PEFT folder, and merged into a weight."""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from miles.models import ModelSpec
from miles.models.peft_folder import TENSORS, PeftModule, peft_modules, peft_tensors


def merged(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """It is summed in float32, and rounded once."""
    return torch.addmm(weight.float(), b.float(), a.float(), alpha=scale).to(weight.dtype)


def read_factors(model: ModelSpec, folder: Path) -> dict[str, Tensor]:
    """By their names in a checkpoint."""
    assert model.adapter
    tensors, stored, found = load_file(folder / TENSORS), peft_tensors(folder), dict[str, Tensor]()
    for module in peft_modules(model):
        a, b = (tensors[stored[name].name] for name in module.shapes(model.adapter.rank))
        found.update(_views(module, a, b))
    return found


def peft_state(model: ModelSpec, dtype: str, fill: Callable[[dict[str, Tensor]], None]) -> dict[str, Tensor]:
    """The tensors of a PEFT folder. `fill` gets the empty factors of each module in turn."""
    assert model.adapter
    tensors: dict[str, Tensor] = {}
    for module in peft_modules(model):
        shapes = module.shapes(model.adapter.rank)
        own = {name: torch.empty(shape, dtype=getattr(torch, dtype)) for name, shape in shapes.items()}
        fill(dict(_views(module, *own.values())))
        tensors |= {f"base_model.model.{model.names.in_memory}{name}": each for name, each in own.items()}
    return tensors


def _views(module: PeftModule, a: Tensor, b: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A goes expert by expert, and B's columns rank by rank."""
    count = len(module.by_expert)
    for expert, factors in enumerate(module.by_expert):
        yield factors[0].a.hf, a.unflatten(0, (count, -1))[expert]
        start = 0
        for each in factors:
            rows = each.base.place.rows if each.base.place else range(start, start := start + each.b.shape[0])
            yield each.b.hf, b[rows.start : rows.stop : rows.step, expert::count]
