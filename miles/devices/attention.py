"""Attention kernels of two kinds: for one block under a mask, and for causal sequences of any lengths.

Their `inputs` are the query, key and value, and perhaps a float32 sink for each head: one more logit in its softmax,
with no value. `backward` gives a gradient for each input. A `scale` of None is head_dim ** -0.5.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_aten = torch.ops.aten


@dataclass(frozen=True)
class MaskedKernel:
    """torch's SDPA, which runs again for the backward pass. It takes `block_size` queries at a time.

    Tensors are [batch, heads, tokens, head_dim], sinks are [batch, heads], and the mask is boolean.
    """

    block_size: int

    def forward(self, inputs: Sequence[Tensor], visible: Tensor, scale: float | None) -> Tensor:
        return _sdpa(inputs, visible, scale)

    def backward(
        self, grad: Tensor, inputs: Sequence[Tensor], visible: Tensor, scale: float | None
    ) -> Sequence[Tensor]:
        inputs = [x.detach().requires_grad_() for x in inputs]
        with torch.enable_grad():
            result = _sdpa(inputs, visible, scale)
        return torch.autograd.grad(result, inputs, grad)


@dataclass(frozen=True)
class Offsets:
    """Where each sequence's queries and keys start, and then their totals, in int32. And the most that one has."""

    queries: Tensor
    keys: Tensor
    most_queries: int
    most_keys: int
    window: int | None = None  # The keys that a query sees, its own included.


class VarlenKernel:
    """Causal attention in sequences that lie end to end, as [tokens, heads, head_dim]. This is the plain twin.

    A sequence's queries belong to its last keys.
    """

    def forward(
        self, inputs: Sequence[Tensor], offsets: Offsets, scale: float | None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The result, and what `backward` wants kept besides."""
        starts = zip(inputs[:3], (offsets.queries, offsets.keys, offsets.keys), strict=True)
        parts = []
        for query, key, value in zip(
            *(x.transpose(0, 1).split(own.diff().tolist(), 1) for x, own in starts), strict=True
        ):
            rows, columns = query.shape[1], key.shape[1]
            visible = query.new_ones(rows, columns, dtype=torch.bool).tril(columns - rows)
            visible = visible.triu(columns - rows + 1 - (offsets.window or columns))
            key, value = (x.repeat_interleave(len(query) // len(x), 0) for x in (key, value))
            parts.append(_sdpa([query, key, value, *inputs[3:]], visible, scale).transpose(0, 1))
        return torch.cat(parts), ()

    def backward(
        self,
        grad: Tensor,
        inputs: Sequence[Tensor],
        offsets: Offsets,
        scale: float | None,
        result: Tensor,
        kept: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        inputs = [x.detach().requires_grad_() for x in inputs]
        with torch.enable_grad():
            result, _ = self.forward(inputs, offsets, scale)
        return torch.autograd.grad(result, inputs, grad)


class FlashKernel(VarlenKernel):
    """The operators behind torch's `varlen_attn`, whose autograd would keep the gathered keys of every layer."""

    def forward(
        self, inputs: Sequence[Tensor], offsets: Offsets, scale: float | None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        options = _options(offsets, scale)
        result, normalizer, *random, _ = _aten._flash_attention_forward(
            *inputs[:3], *_causal(offsets), False, **options
        )
        for sinks in inputs[3:]:  # The normalizer is [heads, tokens].
            normalizer = add_sinks(result.transpose(0, 1), normalizer, sinks)
        return result, [normalizer, *random]

    def backward(
        self,
        grad: Tensor,
        inputs: Sequence[Tensor],
        offsets: Offsets,
        scale: float | None,
        result: Tensor,
        kept: Sequence[Tensor],
    ) -> Sequence[Tensor]:
        (normalizer, *random), options = kept, _options(offsets, scale)
        grads = _aten._flash_attention_backward(
            grad, *inputs[:3], result, normalizer, *_causal(offsets), *random, **options
        )
        by_head = grad.transpose(0, 1), result.transpose(0, 1)
        return *grads, *(sinks_grad(*by_head, normalizer, sinks) for sinks in inputs[3:])


def _causal(offsets: Offsets) -> tuple[Tensor, Tensor, int, int, float, bool]:
    return offsets.queries, offsets.keys, offsets.most_queries, offsets.most_keys, 0.0, True


def _options(offsets: Offsets, scale: float | None) -> dict[str, float | None]:
    return {"scale": scale} | (
        {"window_size_left": offsets.window - 1, "window_size_right": 0} if offsets.window else {}
    )


def _sdpa(inputs: Sequence[Tensor], visible: Tensor, scale: float | None) -> Tensor:
    query, key, value, *sinks = inputs
    if sinks:  # One more key and value, of zeros, whose logit comes through the mask.
        key, value = (F.pad(x, (0, 0, 0, 1)) for x in (key, value))
        last = sinks[0].to(query.dtype)[..., None, None].expand(*query.shape[:-1], 1)
        visible = torch.cat([_additive(visible, query.dtype).expand(*query.shape[:-1], -1), last], -1)
    return F.scaled_dot_product_attention(query, key, value, visible, scale=scale)


def add_sinks(result: Tensor, normalizer: Tensor, sinks: Tensor) -> Tensor:
    """Shrinks the result in place, and gives each row's log-sum-exp with its sink.

    Given both of those, a backward pass that knows nothing of sinks is right for the query, key and value.
    """
    result.mul_((normalizer - sinks[..., None]).sigmoid_()[..., None])
    return torch.logaddexp(normalizer, sinks[..., None], out=torch.empty_like(normalizer))


def sinks_grad(grad: Tensor, result: Tensor, normalizer: Tensor, sinks: Tensor) -> Tensor:
    return -((sinks[..., None] - normalizer).exp_() * (grad.float() * result).sum(-1)).sum(-1)


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf).to(dtype)
