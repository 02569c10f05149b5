"""Adds an adapter to a model that SGLang 0.5.23 has just built, as two more parameters in each of its linear layers.

SGLang's own adapters are outside its checksums, load a misnamed tensor as nothing, and apply only to requests that name
them. These are synced and proven as any weight is, and no request can go without them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from miles.models import ModelSpec
from miles.models.adapter import Factors
from miles.models.weights import Weight

Loaders = dict[str, Callable[[Tensor], object]]  # By a tensor's name, what copies this rank's part of it.


class _Product:
    """What an adapter adds to a layer's result. In a row-parallel layer, that is before the ranks' sum."""

    def __init__(self, a: Tensor, b: Tensor, scale: float) -> None:
        self._a, self._b, self._scale, self.has_run = a, b, scale, False

    def after(self, apply: Callable[..., Tensor], layer: Any, x: Tensor, *args: Any, **options: Any) -> Tensor:
        result = apply(layer, x, *args, **options)
        self.add_to_columns(result.view(-1, len(self._b)).T, x.reshape(-1, x.shape[-1]).T)
        return result

    def add_to_columns(self, result: Tensor, x: Tensor) -> Tensor:
        """Both are [features, tokens]."""
        self.has_run = True
        return result.addmm_(self._b, self._a @ x, alpha=self._scale)


def add_adapter(module: Any, model: ModelSpec, tp: int, tp_rank: int) -> Loaders:
    """A fused layer's `lora_a` stacks its modules' A. Its `lora_b` has a block for each weight, and zeros elsewhere."""
    assert model.adapter
    factors = {each.base.hf: each for each in model.factors(range(model.num_layers))}
    by_parameter: dict[str, list[Weight]] = {each.base.sglang: [] for each in factors.values()}
    for weight in model.all_weights():
        by_parameter.get(weight.sglang, []).append(weight)
    loaders, layers = Loaders(), {}
    for name, weights in by_parameter.items():
        layers[name] = layer = module.get_submodule(name.removesuffix(".weight"))
        loaders |= _add_factors(layer, [(each, factors.get(each.hf)) for each in weights], tp, tp_rank)
        layer.adapter = _Product(layer.lora_a, layer.lora_b, model.adapter.scale)
        layer.quant_method.apply = functools.partial(layer.adapter.after, layer.quant_method.apply)
    _check_first_pass(module, layers)
    return loaders


def _add_factors(layer: Any, weights: list[tuple[Weight, Factors | None]], tp: int, tp_rank: int) -> Loaders:
    stacked = list(dict.fromkeys(factors.a for _, factors in weights if factors))
    (outputs, inputs), rank = layer.weight.shape, stacked[0].shape[0]
    a, b = layer.weight.new_zeros(len(stacked), rank, inputs), layer.weight.new_zeros(outputs, len(stacked), rank)
    layer.lora_a, layer.lora_b = (torch.nn.Parameter(x, requires_grad=False) for x in (a.flatten(0, 1), b.flatten(1)))
    loaders, start = Loaders(), 0

    def own(weight: Weight, tensor: Tensor) -> Tensor:
        copies = weight.engine_copies(tp)
        return tensor if weight.split is None else tensor.chunk(tp // copies, weight.split)[tp_rank // copies]

    def load(weight: Weight, target: Tensor, tensor: Tensor) -> None:
        target.copy_(own(weight, tensor).view(target.shape))

    for weight, factors in weights:
        rows = slice(start, start := start + len(own(weight, torch.empty(weight.shape, device="meta"))))
        if factors:
            index = stacked.index(factors.a)
            loaders[factors.a.hf] = functools.partial(load, factors.a, a[index])
            loaders[factors.b.hf] = functools.partial(load, factors.b, b[rows, index])
    assert start == outputs, f"SGLang's {weights[0][0].sglang} has other rows than its weights"
    return loaders


def _check_first_pass(module: Any, layers: dict[str, Any]) -> None:
    """A fused kernel that reads a layer's weight by itself would leave its adapter out."""
    forward = module.forward

    @functools.wraps(forward)
    def checked(*args: Any, **options: Any) -> Any:
        result = forward(*args, **options)
        if skipped := [name for name, layer in layers.items() if not layer.adapter.has_run]:
            raise RuntimeError(f"SGLang computes {skipped[0]} without its adapter. Set weights.merge_adapter=true.")
        layers.clear()
        return result

    module.forward = checked
