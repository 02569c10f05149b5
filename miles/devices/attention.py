"""Attention kernels of two kinds: for one block under a mask, and for causal sequences of any lengths."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class MaskedKernel:
    """torch's SDPA, which runs again for the backward pass. It takes `block_size` queries at a time.

    Tensors are [batch, heads, tokens, head_dim], and the mask is boolean.
    """

    block_size: int

    def forward(self, inputs: Sequence[Tensor], visible: Tensor) -> tuple[Tensor, Tensor | None]:
        """From the query, key and value: the result, and what `backward` wants kept besides."""
        query, key, value = inputs
        return F.scaled_dot_product_attention(query, key, value, visible), None

    def backward(
        self, grad: Tensor, inputs: Sequence[Tensor], visible: Tensor, result: Tensor, kept: Tensor | None
    ) -> Sequence[Tensor]:
        inputs = [x.detach().requires_grad_() for x in inputs]
        with torch.enable_grad():
            result, _ = self.forward(inputs, visible)
        return torch.autograd.grad(result, inputs, grad)


class CpuKernel(MaskedKernel):
    """The two operators behind SDPA on a CPU. With each row's log-sum-exp kept, nothing runs twice."""

    def forward(self, inputs: Sequence[Tensor], visible: Tensor) -> tuple[Tensor, Tensor | None]:
        mask = _additive(visible, inputs[0].dtype)
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*inputs, attn_mask=mask)

    def backward(
        self, grad: Tensor, inputs: Sequence[Tensor], visible: Tensor, result: Tensor, kept: Tensor | None
    ) -> Sequence[Tensor]:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, *inputs, result, kept, dropout_p=0.0, is_causal=False, attn_mask=_additive(visible, grad.dtype)
        )


@dataclass(frozen=True)
class Offsets:
    """Where each sequence's queries and keys start, and then their totals, in int32. And the most that one has."""

    queries: Tensor
    keys: Tensor
    most_queries: int
    most_keys: int


class VarlenKernel:
    """Causal attention in sequences that lie end to end, as [tokens, heads, head_dim]. This is the plain twin.

    A sequence's queries belong to its last keys.
    """

    def forward(self, inputs: Sequence[Tensor], offsets: Offsets) -> tuple[Tensor, Sequence[Tensor]]:
        """From the query, key and value: the result, and what `backward` wants kept besides."""
        starts = offsets.queries, offsets.keys, offsets.keys
        sequences = (x.transpose(0, 1).split(own.diff().tolist(), 1) for x, own in zip(inputs, starts, strict=True))
        parts = []
        for query, key, value in zip(*sequences, strict=True):
            rows, columns = query.shape[1], key.shape[1]
            visible = query.new_ones(rows, columns, dtype=torch.bool).tril(columns - rows)
            parts.append(F.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True).transpose(0, 1))
        return torch.cat(parts), ()

    def backward(
        self, grad: Tensor, inputs: Sequence[Tensor], offsets: Offsets, result: Tensor, kept: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        inputs = [x.detach().requires_grad_() for x in inputs]
        with torch.enable_grad():
            result, _ = self.forward(inputs, offsets)
        return torch.autograd.grad(result, inputs, grad)


class FlashKernel(VarlenKernel):
    """The operators behind torch's `varlen_attn`, whose autograd would keep the gathered keys of every layer."""

    def forward(self, inputs: Sequence[Tensor], offsets: Offsets) -> tuple[Tensor, Sequence[Tensor]]:
        result, *kept, _ = torch.ops.aten._flash_attention_forward(*inputs, *_causal(offsets), False)
        return result, kept

    def backward(
        self, grad: Tensor, inputs: Sequence[Tensor], offsets: Offsets, result: Tensor, kept: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        log_sum_exp, *random = kept
        return torch.ops.aten._flash_attention_backward(grad, *inputs, result, log_sum_exp, *_causal(offsets), *random)


def _causal(offsets: Offsets) -> tuple[Tensor, Tensor, int, int, float, bool]:
    return offsets.queries, offsets.keys, offsets.most_queries, offsets.most_keys, 0.0, True


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf).to(dtype)
