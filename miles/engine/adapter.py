"""Adds an adapter to a model that SGLang 0.5.23 has just built, as two more parameters in each of its linear layers.

SGLang's own adapters are outside its checksums, load a misnamed tensor as nothing, and apply only to requests that name
them. These are synced and proven as any weight is, and no request can go without them.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from miles.engine.slots import in_slot, read_key
from miles.models import ModelSpec
from miles.models.adapter import Factors
from miles.models.weights import Weight

Loaders = dict[str, Callable[[Tensor], object]]  # By a tensor's name, what copies this rank's part of it.


class Gates:
    """Which adapter each token of a pass has, in two forms. They are written before the pass.

    `scales` has, for each token and slot, the scale of the token's own adapter, and 0 for the others. It is always in
    the same memory, so a CUDA graph can read it. `runs` are the spans of tokens with one adapter, if there are few.
    """

    def __init__(self, slots: int, most_tokens: int) -> None:
        self.slots, self.scales = slots, torch.zeros(most_tokens, slots, dtype=torch.float32)
        self.runs: list[tuple[int, float, slice]] = []

    def open(self, keys: Sequence[str | None], tokens: Sequence[int]) -> None:
        """For requests with these cache keys, and so many tokens each."""
        runs, end = [], 0
        for key, run in itertools.groupby(zip(keys, tokens, strict=True), lambda pair: pair[0]):
            runs.append((*read_key(key), slice(end, end := end + sum(count for _, count in run))))
        own = torch.zeros(end, self.slots, dtype=torch.float32, pin_memory=self.scales.is_cuda)
        for slot, scale, span in runs:
            own[span, slot] = scale
        self.scales[:end].copy_(own, non_blocking=True)
        self.runs = runs if len(runs) <= self.slots else []


class _Product:
    """What adapters add to a layer's result. In a row-parallel layer, that is before the ranks' sum.

    `a` is [inner, inputs] and `b` [inner, outputs], with the slots one after another.
    """

    def __init__(self, a: Tensor, b: Tensor, scale: float | Gates) -> None:
        self._a, self._b, self._scale, self.has_run = a, b.T, scale, False

    def after(self, apply: Callable[..., Tensor], layer: Any, x: Tensor, *args: Any, **options: Any) -> Tensor:
        result = apply(layer, x, *args, **options)
        self.add_to_columns(result.view(-1, len(self._b)).T, x.reshape(-1, x.shape[-1]).T)
        return result

    def add_to_columns(self, result: Tensor, x: Tensor) -> Tensor:
        """Both are [features, tokens]."""
        self.has_run, gates = True, self._scale
        if not isinstance(gates, Gates):
            return result.addmm_(self._b, self._a @ x, alpha=gates)
        if gates.runs and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
            a, b = self._a.chunk(gates.slots), self._b.chunk(gates.slots, 1)
            for slot, scale, span in gates.runs:
                result[:, span].addmm_(b[slot], a[slot] @ x[:, span], alpha=scale)
            return result
        narrow, scales = self._a @ x, gates.scales[: x.shape[1]].T[:, None]
        # Another job's infinity, times 0, would not be 0.
        narrow.unflatten(0, (gates.slots, -1)).masked_fill_(scales == 0, 0).mul_(scales)
        return result.addmm_(self._b, narrow)


def add_adapter(module: Any, model: ModelSpec, tp: int, tp_rank: int, gates: Gates | None = None) -> Loaders:
    """With `gates`, there is one for each slot, of the model's rank at most.

    A fused layer's `lora_a` stacks its modules' A. Its `lora_b` has a block for each weight, and zeros elsewhere.
    """
    assert model.adapter
    slots = list[int | None](range(gates.slots) if gates else [None])
    factors = {each.base.hf: each for each in model.factors(range(model.num_layers))}
    by_parameter: dict[str, list[Weight]] = {each.base.sglang: [] for each in factors.values()}
    for weight in model.all_weights():
        by_parameter.get(weight.sglang, []).append(weight)
    loaders, layers = Loaders(), {}
    for name, weights in by_parameter.items():
        layers[name] = layer = module.get_submodule(name.removesuffix(".weight"))
        own = [(each, factors.get(each.hf)) for each in weights]
        stacked = list(dict.fromkeys(each.a for _, each in own if each))
        b, a = (layer.weight.new_zeros(len(slots), len(stacked), model.adapter.rank, n) for n in layer.weight.shape)
        for slot, own_a, own_b in zip(slots, a, b, strict=True):
            for kind, factor in ("lora_a", own_a), ("lora_b", own_b):
                layer.register_parameter(in_slot(kind, slot), torch.nn.Parameter(factor, requires_grad=False))
            loaders |= {in_slot(hf, slot): load for hf, load in _loaders(own, stacked, own_a, own_b, tp, tp_rank)}
        layer.adapter = _Product(a.flatten(0, 2), b.flatten(0, 2), gates or model.adapter.scale)
        layer.quant_method.apply = functools.partial(layer.adapter.after, layer.quant_method.apply)
    _check_first_pass(module, layers)
    return loaders


def _loaders(
    weights: list[tuple[Weight, Factors | None]], stacked: list[Weight], a: Tensor, b: Tensor, tp: int, tp_rank: int
) -> Iterator[tuple[str, Callable[[Tensor], None]]]:
    """For one slot of one layer. `a` and `b` are [modules, rank, features]."""

    def own(weight: Weight, tensor: Tensor) -> Tensor:
        copies = weight.engine_copies(tp)
        return tensor if weight.split is None else tensor.chunk(tp // copies, weight.split)[tp_rank // copies]

    def load(weight: Weight, target: Tensor, rank_axis: int, tensor: Tensor) -> None:
        part = own(weight, tensor).movedim(rank_axis, 0)
        target[: len(part)], target[len(part) :] = part, 0

    start = 0
    for weight, factors in weights:
        rows = slice(start, start := start + len(own(weight, torch.empty(weight.shape, device="meta"))))
        if factors:
            index = stacked.index(factors.a)
            yield factors.a.hf, functools.partial(load, factors.a, a[index], 0)
            yield factors.b.hf, functools.partial(load, factors.b, b[index, :, rows], 1)
    assert start == b.shape[-1], f"SGLang's {weights[0][0].sglang} has other rows than its weights"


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
