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

from miles.models.feed_forwards import Experts
from miles.trainer.datum import UNROUTED
from miles.trainer.memory import expert_chunk_tokens
from miles.trainer.rank.inputs import Inputs
from miles.trainer.rank.modules import DenseMLP, divided_parameter, whole_parameter
from miles.trainer.rank.operators import Float32Linear, main_grad
from miles.trainer.rank.routers import choose, shares_of


class ExpertMLP(torch.nn.Module):
    """The router and this rank's experts, of the layer with this `index`.

    The experts are stacked in `gate_and_up` and `down`. Tensor parallelism divides each one's units.
    Their biases are flat, so that weight decay spares them.
    """

    def __init__(self, config: Any, spec: Experts, index: int) -> None:
        super().__init__()
        self.config, self.kernels, self.spec, self._index = config, config.kernels, spec, index
        tp, ep, hidden = config.tensor_model_parallel_size, config.expert_model_parallel_size, spec.hidden_size
        self.own = spec.own(ep, parallel_state.get_expert_model_parallel_rank())
        count, units = len(self.own), spec.units
        self.group = parallel_state.get_expert_tensor_and_model_parallel_group()
        self.chunk_tokens = expert_chunk_tokens(hidden, units // tp, min(count, spec.per_token))
        self.router = whole_parameter(config, spec.count, hidden)
        self.gate_and_up = divided_parameter(config, count, 2 * units, hidden, split=1)
        self.down = divided_parameter(config, count, hidden, units, split=2)
        self._weights = [self.gate_and_up, self.down]
        if spec.bias:
            self.router_bias, self.down_bias = (
                whole_parameter(config, spec.count),
                whole_parameter(config, spec.count * hidden),
            )
            self.gate_and_up_bias = divided_parameter(config, count * 2 * units)
            self._weights.append(self.gate_and_up_bias)
        for weight in self._weights:
            vars(weight).update(allreduce=ep == 1)  # Megatron reduces the others among their experts' replicas.
        self.choice_bias = torch.nn.Buffer(torch.zeros(spec.count)) if spec.sigmoid else None
        self.shared = DenseMLP(config, spec.shared) if spec.shared else None
        self.shared_gate = whole_parameter(config, 1, hidden) if spec.gates_shared else None

    def forward(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        x = hidden.squeeze(1)
        shares, chosen = self._route(x, inputs)
        result = self._mix(x, shares, chosen.int(), inputs.expert_rows)
        if self.spec.bias:
            by_expert = shares.new_zeros(len(x), self.spec.count).scatter_add(1, chosen, shares)
            result = result.addmm(by_expert.to(x.dtype), self.down_bias.view(self.spec.count, -1))
        if self.shared:
            shared = self.shared(hidden, inputs).squeeze(1)
            if self.shared_gate is not None:
                shared = shared * Float32Linear.apply(self.kernels, x, self.shared_gate).sigmoid().to(x.dtype)
            result = result + shared
        return result.unsqueeze(1)

    def gathered(self, rows: Tensor) -> Tensor:
        return tensor_parallel.gather_from_sequence_parallel_region(rows, group=self.group)

    def scattered(self, sums: Tensor) -> Tensor:
        return tensor_parallel.reduce_scatter_to_sequence_parallel_region(sums, group=self.group)

    def first_product(self, rows: Tensor, chunk: "_Chunk") -> Tensor:
        result = self.kernels.grouped_product(rows, self.gate_and_up.mT, chunk.ends)
        if self.spec.bias:
            self.kernels.add_grouped_biases(result, self.gate_and_up_bias.view(len(self.own), -1), chunk.ends)
        return result

    def _route(self, x: Tensor, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their shares in it. An engine's choices overrule the router's."""
        logits = Float32Linear.apply(self.kernels, x, self.router)
        logits = logits + self.router_bias if self.spec.bias else logits
        chosen = choose(self.spec, logits.detach(), self.choice_bias)
        if inputs.experts is not None:
            given = inputs.experts[:, self._index].split(len(x))[parallel_state.get_tensor_model_parallel_rank()]
            chosen = torch.where(given == UNROUTED, chosen, given)
        return shares_of(self.spec, logits, chosen), chosen

    def _mix(self, x: Tensor, shares: Tensor, chosen: Tensor, rows: int) -> Tensor:
        length = len(x)
        if padding := rows - length:
            x, shares = (F.pad(each, (0, 0, 0, padding)) for each in (x, shares))
            chosen = F.pad(chosen, (0, 0, 0, padding), value=UNROUTED)
        is_repeat = bool(self.config.recompute_granularity) and torch.is_grad_enabled()
        mixed = _Mix.apply(self, is_repeat, x, self.gathered(shares), self.gathered(chosen), *self._weights)
        return mixed[:length] if padding else mixed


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
        ctx: Any, layer: ExpertMLP, is_repeat: bool, x: Tensor, shares: Tensor, chosen: Tensor, *_weights: Tensor
    ) -> Tensor:
        kernels, activation, size = layer.kernels, layer.spec.activation, layer.chunk_tokens
        chunks = [_sort_chunk(layer.own, shares, chosen, slice(i, i + size)) for i in range(0, len(chosen), size)]
        ctx.layer, ctx.chunks, ctx.kept, ctx.choices = layer, chunks, {}, chosen.shape
        ctx.save_for_backward(x)
        if is_repeat:
            return torch.zeros_like(x)
        everyone = layer.gathered(x)
        sums = torch.empty_like(everyone)
        for chunk in chunks:
            rows = kernels.take_rows(everyone[chunk.tokens], chunk.sources, chunk.count)
            rows = layer.first_product(rows, chunk)
            if x.requires_grad and len(layer.own) == len(layer.router):
                ctx.kept[chunk.tokens.start] = rows
            rows = kernels.swiglu(rows, chunk.shares, chunk.count, activation)
            rows = kernels.grouped_product(rows, layer.down.mT, chunk.ends)
            kernels.sum_rows(rows, chunk.places, chunk.count, sums[chunk.tokens])
            del rows
        return layer.scattered(sums)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        layer, kernels, activation = ctx.layer, ctx.layer.kernels, ctx.layer.spec.activation
        everyone, grads = layer.gathered(*ctx.saved_tensors), layer.gathered(grad.contiguous())
        sums, shares_grad = torch.empty_like(everyone), everyone.new_empty(ctx.choices, dtype=torch.float32)
        while ctx.chunks:
            chunk = ctx.chunks.pop()
            count, ends, inner = chunk.count, chunk.ends, ctx.kept.pop(chunk.tokens.start, None)
            rows = kernels.take_rows(everyone[chunk.tokens], chunk.sources, count)
            if inner is None:
                inner = layer.first_product(rows, chunk)
            outer = kernels.take_rows(grads[chunk.tokens], chunk.sources, count)
            activated = kernels.swiglu(inner, chunk.shares, count, activation)
            kernels.add_grouped_product(main_grad(layer.down), outer, activated, ends)
            del activated
            outer = kernels.grouped_product(outer, layer.down, ends)
            inner, by_row = kernels.swiglu_backward(outer, inner, chunk.shares, count, activation)
            kernels.add_grouped_product(main_grad(layer.gate_and_up), inner, rows, ends)
            if layer.spec.bias:
                totals = main_grad(layer.gate_and_up_bias).view(len(layer.own), -1, 1)
                kernels.add_grouped_product(totals, inner, inner.new_ones(len(inner), 1), ends)
            del rows, outer
            inner = kernels.grouped_product(inner, layer.gate_and_up, ends)
            kernels.sum_rows(inner, chunk.places, count, sums[chunk.tokens])
            del inner
            taken = by_row[chunk.places.clamp(max=len(by_row) - 1)]
            shares_grad[chunk.tokens] = torch.where(chunk.places < count, taken, 0.0)
        return None, None, layer.scattered(sums), shares_grad, *[None] * (len(ctx.needs_input_grad) - 4)
