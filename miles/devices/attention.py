"""Kernels for one block of masked attention. Tensors are [batch, heads, tokens, head_dim], and the mask is boolean."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Kernel:
    """torch's SDPA, which runs again for the backward pass. It takes `block_size` queries at a time."""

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


class CpuKernel(Kernel):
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


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf).to(dtype)
