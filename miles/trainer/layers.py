"""The small pieces of a layer that Transformer Engine or Apex would otherwise supply."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class RMSNorm(torch.nn.RMSNorm):
    """Megatron's own wrapper of torch's norm refuses sequence parallelism, which needs only a tag on the weight."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps=eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class UnfusedRMSNorm(RMSNorm):
    """For a device on which torch makes the norm of small operators, each of which autograd would keep and undo."""

    def forward(self, x: Tensor) -> Tensor:
        return _Norm.apply(x, self.weight, self.eps)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        scaled = grad * scale
        products = scaled * x
        along = (products @ weight.float())[..., None] * scale.square() / len(weight)
        x_grad = scaled.mul_(weight).addcmul_(x, along, value=-1)
        return x_grad.to(x.dtype), products.flatten(0, -2).sum(0).to(weight.dtype), None


class SwiGLU(torch.nn.Module):
    """Keeps only its input for the backward pass: half of what autograd would."""

    def __init__(self, config: Any) -> None:
        super().__init__()

    def forward(self, gate_and_up: Tensor) -> Tensor:
        return _SwiGLU.apply(gate_and_up)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_and_up)
        gate, up = gate_and_up.chunk(2, -1)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (gate_and_up,) = ctx.saved_tensors
        result = torch.empty_like(gate_and_up)
        (gate, up), (gate_grad, up_grad) = gate_and_up.chunk(2, -1), result.chunk(2, -1)
        torch.mul(grad, F.silu(gate), out=up_grad)
        torch.ops.aten.silu_backward.grad_input(grad * up, gate, grad_input=gate_grad)
        return result


def add_weight_gradient(inputs: Tensor, output_grad: Tensor, main_grad: Tensor) -> None:
    """Adds a linear layer's weight gradient straight to Megatron's float32 buffer."""
    if inputs.dtype == main_grad.dtype:
        main_grad.addmm_(output_grad.T, inputs)
    else:
        main_grad.add_(output_grad.T @ inputs)


def embed(weight: Tensor, ids: Tensor) -> Tensor:
    """The rows `ids` of `weight`, and zeros for ids that it does not have."""
    return _Embed.apply(weight, ids)


class _Embed(torch.autograd.Function):
    """torch's embedding would make a gradient as large as the vocabulary for each micro-batch."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor) -> Tensor:
        ctx.weight, ctx.rows = weight, ids.clamp(0, len(weight) - 1)
        ctx.held = (ctx.rows == ids)[:, None]
        return weight[ctx.rows] * ctx.held

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.weight.main_grad.index_add_(0, ctx.rows, grad.float() * ctx.held)
        return None, None
