"""A layer's router and experts. The host never learns which token goes where, and so never waits for the device.

The ranks that share a layer's experts gather each other's tokens, each runs its own experts on those that chose them,
and the sums are scattered back. An all-to-all would need the counts on the host. Buffers are as large as they could
have to be, and only the rows in use are touched. Tokens go through in chunks, which bounds those buffers.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from miles.models.layers import Experts
from miles.trainer.datum import UNROUTED
from miles.trainer.memory import expert_chunk_tokens
from miles.trainer.rank.inputs import Inputs
from miles.trainer.rank.operators import Float32Linear, main_grad


class ExpertMLP(torch.nn.Module):
    """The router and this rank's experts, of the layer with this `index`.

    The experts are stacked in `gate_and_up` and `down`. Tensor parallelism divides each one's units.
    """

    def __init__(self, config: Any, spec: Experts, index: int) -> None:
        super().__init__()
        self.config, self.kernels, self._spec, self._index = config, config.kernels, spec, index
        tp, ep, hidden = config.tensor_model_parallel_size, config.expert_model_parallel_size, spec.hidden_size
        self.own = spec.own(ep, parallel_state.get_expert_model_parallel_rank())
        count, units = len(self.own), spec.units // tp
        self.group = parallel_state.get_expert_tensor_and_model_parallel_group()
        self.chunk_tokens = expert_chunk_tokens(hidden, units, min(count, spec.per_token))
        self.router, self.gate_and_up, self.down = (
            torch.nn.Parameter(torch.zeros(shape, dtype=config.params_dtype, device=config.device))
            for shape in [(spec.count, hidden), (count, 2 * units, hidden), (count, hidden, units)]
        )
        vars(self.router).update(sequence_parallel=config.sequence_parallel)
        for weight, dimension in (self.gate_and_up, 1), (self.down, 2):
            tensor_parallel.set_tensor_model_parallel_attributes(weight, True, dimension, 1)
            vars(weight).update(allreduce=ep == 1)  # Megatron reduces the others among their experts' replicas.

    def forward(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        x = hidden.squeeze(1)
        shares, chosen = self._route(x, inputs)
        if padding := inputs.expert_rows - len(x):
            x, shares = (F.pad(each, (0, 0, 0, padding)) for each in (x, shares))
            chosen = F.pad(chosen, (0, 0, 0, padding), value=UNROUTED)
        is_repeat = bool(self.config.recompute_granularity) and torch.is_grad_enabled()
        shares, chosen = self.gathered(shares), self.gathered(chosen)
        mixed = _Mix.apply(self, is_repeat, x, shares, chosen, self.gate_and_up, self.down)
        return mixed[: len(hidden)].unsqueeze(1) if padding else mixed.unsqueeze(1)

    def gathered(self, rows: Tensor) -> Tensor:
        return tensor_parallel.gather_from_sequence_parallel_region(rows, group=self.group)

    def scattered(self, sums: Tensor) -> Tensor:
        return tensor_parallel.reduce_scatter_to_sequence_parallel_region(sums, group=self.group)

    def _route(self, x: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their shares in it. An engine's choices overrule the router's."""
        logits = Float32Linear.apply(self.kernels, x, self.router)
        chosen = logits.topk(self._spec.per_token).indices
        if inputs.experts is not None:
            given = inputs.experts[:, self._index].split(len(x))[parallel_state.get_tensor_model_parallel_rank()]
            chosen = torch.where(given == UNROUTED, chosen, given)
        if not self._spec.normalize:
            return logits.softmax(1).gather(1, chosen), chosen.int()
        return logits.gather(1, chosen).softmax(1), chosen.int()


@dataclass(frozen=True)
class _Chunk:
    """Some tokens' choices, sorted by expert. Those of this rank's experts come first, and each is a row."""

    tokens: slice
    sources: Tensor  # Each row's token, within the chunk.
    shares: Tensor  # Each row's.
    places: Tensor  # For each token and choice, its row. Another rank's expert has one that is not in use.
    ends: Tensor  # Of each expert's rows.
    count: Tensor  # Of the rows in use.


def _sort_chunk(own: range, shares: Tensor, chosen: Tensor, tokens: slice) -> _Chunk:
    chosen = chosen[tokens] - own.start
    (length, choices), numbers = chosen.shape, functools.partial(torch.arange, device=chosen.device)
    keys, order = torch.where(chosen < 0, len(own), chosen).flatten().short().sort(stable=True)
    ends = torch.searchsorted(keys, numbers(len(own), dtype=keys.dtype), right=True, out_int32=True)
    places = torch.empty_like(order).scatter_(0, order, numbers(len(order))).view_as(chosen)
    rows = order[: length * min(choices, len(own))]
    return _Chunk(tokens, rows // choices, shares[tokens].flatten()[rows], places, ends, ends[-1:])


class _Mix(torch.autograd.Function):
    """The sum of each token's experts, by their shares. It takes this rank's tokens, and all ranks' choices.

    For the backward pass it keeps only its own tokens, and the experts' first products if all of their rows are in use.
    A pass that repeats the layer for its backward pass does nothing here, because the layer's result is not read again.
    """

    @staticmethod
    def forward(
        ctx: Any, layer: ExpertMLP, is_repeat: bool, x: Tensor, shares: Tensor, chosen: Tensor, *weights: Tensor
    ) -> Tensor:
        kernels, (gate_and_up, down), size = layer.kernels, weights, layer.chunk_tokens
        chunks = [_sort_chunk(layer.own, shares, chosen, slice(i, i + size)) for i in range(0, len(chosen), size)]
        ctx.layer, ctx.chunks, ctx.kept, ctx.choices = layer, chunks, {}, chosen.shape
        ctx.save_for_backward(x)
        if is_repeat:
            return torch.zeros_like(x)
        everyone = layer.gathered(x)
        sums = torch.empty_like(everyone)
        for chunk in chunks:
            rows = kernels.take_rows(everyone[chunk.tokens], chunk.sources, chunk.count)
            rows = kernels.grouped_product(rows, gate_and_up.mT, chunk.ends)
            if x.requires_grad and len(layer.own) == len(layer.router):
                ctx.kept[chunk.tokens.start] = rows
            rows = kernels.grouped_product(kernels.swiglu(rows, chunk.shares, chunk.count), down.mT, chunk.ends)
            kernels.sum_rows(rows, chunk.places, chunk.count, sums[chunk.tokens])
            del rows
        return layer.scattered(sums)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, kernels = ctx.layer, ctx.layer.kernels
        everyone, grads = layer.gathered(*ctx.saved_tensors), layer.gathered(grad.contiguous())
        sums, shares_grad = torch.empty_like(everyone), everyone.new_empty(ctx.choices, dtype=torch.float32)
        while ctx.chunks:
            chunk = ctx.chunks.pop()
            count, ends, inner = chunk.count, chunk.ends, ctx.kept.pop(chunk.tokens.start, None)
            rows = kernels.take_rows(everyone[chunk.tokens], chunk.sources, count)
            if inner is None:
                inner = kernels.grouped_product(rows, layer.gate_and_up.mT, ends)
            outer = kernels.take_rows(grads[chunk.tokens], chunk.sources, count)
            kernels.add_grouped_product(main_grad(layer.down), outer, kernels.swiglu(inner, chunk.shares, count), ends)
            outer = kernels.grouped_product(outer, layer.down, ends)
            inner, by_row = kernels.swiglu_backward(outer, inner, chunk.shares, count)
            kernels.add_grouped_product(main_grad(layer.gate_and_up), inner, rows, ends)
            del rows, outer
            inner = kernels.grouped_product(inner, layer.gate_and_up, ends)
            kernels.sum_rows(inner, chunk.places, count, sums[chunk.tokens])
            del inner
            taken = by_row[chunk.places.clamp(max=len(by_row) - 1)]
            shares_grad[chunk.tokens] = torch.where(chunk.places < count, taken, 0.0)
        return None, None, layer.scattered(sums), shares_grad, None, None, None
