"""Adds an adapter's factors to the linear layers of a built model.

The factors' inner product is narrow, so it is what crosses between tensor-parallel ranks.
A layer's `lora_a` and `lora_b` stack those of its weights.
"""

import functools
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor

from miles.devices.kernels.plain import Kernels
from miles.models.adapter import Factors
from miles.models.weights import Weight
from miles.trainer.rank.expert_linear import ExpertLinear
from miles.trainer.rank.modules import divided_parameter, whole_parameter
from miles.trainer.rank.operators import Linear, main_grad
from miles.trainer.rank.shards import Shard

_Block = tuple[slice, slice, slice]  # Of one weight: its outputs, its part of the inner product, and its rows of B.


def add_adapter(model: Any, factors: Sequence[Factors], shards: dict[str, Shard], scale: float) -> None:
    """`shards` are this rank's, of the model's weights and of the adapter's."""
    by_owner: dict[str, list[Factors]] = {}
    for each in factors:
        by_owner.setdefault(each.a.megatron.removesuffix(".lora_a"), []).append(each)
    for name, own in by_owner.items():
        layer = model.get_submodule(name)
        experts = [len(layer.weight)] if isinstance(layer, ExpertLinear) else []
        layer.lora_a = _parameter(model.config, list(dict.fromkeys(each.a for each in own)), experts)
        layer.lora_b = _parameter(model.config, [each.b for each in own], experts)
        if experts:
            layer.lora_scale = scale
        else:
            blocks = [(_rows(shards[x.base.hf]), _rows(shards[x.a.hf]), _rows(shards[x.b.hf])) for x in own]
            layer.register_forward_hook(
                functools.partial(_add_product, model.config.kernels, own[0].base.split, blocks, scale)
            )


def random_a(weight: Weight, seed: int) -> Tensor:
    """As PEFT draws it. It depends on the weight's name, and not on the layout."""
    generator, bound = (
        torch.Generator().manual_seed(zlib.crc32(f"{seed} {weight.hf}".encode())),
        weight.shape[1] ** -0.5,
    )
    return torch.empty(weight.shape).uniform_(-bound, bound, generator=generator)


def _parameter(config: Any, stacked: list[Weight], experts: list[int]) -> torch.nn.Parameter:
    first, rows = stacked[0], sum(weight.shape[0] for weight in stacked)
    shape = *experts, rows // (experts[0] if experts else 1), first.shape[1]
    if first.split is None:
        parameter = whole_parameter(config, *shape)
    else:
        parameter = divided_parameter(config, *shape, split=len(experts) + first.split)
    vars(parameter).update(allreduce=not experts or config.expert_model_parallel_size == 1)
    return parameter


def _rows(shard: Shard) -> slice:
    """Of its parameter."""
    rows, columns = shard.box.shape
    return slice(shard.start // columns, shard.start // columns + rows)


def _add_product(
    kernels: Kernels, split: int | None, blocks: list[_Block], scale: float, layer: Any, inputs: Any, outputs: Any
) -> tuple[Tensor, None]:
    narrow = Linear.apply(kernels, inputs[0].squeeze(1), layer.lora_a) * scale
    if split == 0:
        narrow = tensor_parallel.gather_from_sequence_parallel_region(narrow)
    elif split == 1:
        narrow = tensor_parallel.reduce_scatter_to_sequence_parallel_region(narrow)
    return _Widen.apply(kernels, blocks, outputs[0], narrow, layer.lora_b), None


class _Widen(torch.autograd.Function):
    """Adds `narrow @ b.T` to a layer's result, block by block. It does so in place, as nothing else reads that."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, blocks: list[_Block], result: Tensor, narrow: Tensor, b: Tensor) -> Tensor:
        ctx.kernels, ctx.blocks, ctx.b = kernels, blocks, b
        ctx.save_for_backward(narrow)
        result = result.detach()
        for outputs, inner, rows in blocks:
            result[:, 0, outputs].addmm_(narrow[:, inner], b[rows].T)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor, Tensor, None]:
        (narrow,), b = ctx.saved_tensors, ctx.b
        narrow_grad, b_grad = torch.zeros_like(narrow), main_grad(b)
        for outputs, inner, rows in ctx.blocks:
            narrow_grad[:, inner].addmm_(grad[:, 0, outputs], b[rows])
            ctx.kernels.add_product(b_grad[rows], grad[:, 0, outputs].T, narrow[:, inner])
        return None, None, grad, narrow_grad, None
