"""The device's kernels as operators that autograd knows.

Each adds its weights' gradients straight to Megatron's float32 buffer, and gives autograd none.
"""

from typing import Any

import torch
from torch import Tensor

from miles.devices.kernels.plain import Kernels


def main_grad(weight: Any) -> Tensor:
    """The buffer to add a weight's gradient to, in a backward pass.

    Megatron's hook on the weight, which starts the reduction among ranks, insists on a `grad`. It then drops it unread.
    """
    weight.grad = weight.new_zeros(()).expand_as(weight)
    weight.grad_added_to_main_grad, weight.zero_out_wgrad = True, False
    return weight.main_grad


class Embed(torch.autograd.Function):
    """The rows `ids` of `weight`, and zeros for ids that it does not have."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor) -> Tensor:
        ctx.weight, ctx.rows = weight, ids.clamp(0, len(weight) - 1)
        ctx.held = (ctx.rows == ids)[:, None]
        return weight[ctx.rows] * ctx.held

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        main_grad(ctx.weight).index_add_(0, ctx.rows, grad.float() * ctx.held)
        return None, None


class Norm(torch.autograd.Function):
    """The RMS norm of `x + residual`, and that sum. The gradients of both are joined in one pass."""

    @staticmethod
    def forward(
        ctx: Any, kernels: Kernels, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        normed, total, scale = kernels.norm(x, residual, weight, eps)
        ctx.kernels, ctx.weight, ctx.has_residual = kernels, weight, residual is not None
        ctx.save_for_backward(total, scale)
        ctx.set_materialize_grads(False)
        return normed, total

    @staticmethod
    def backward(ctx: Any, grad: Tensor, total_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        total, scale = ctx.saved_tensors
        result, weight_grad = ctx.kernels.norm_backward(grad, total_grad, total, ctx.weight, scale)
        main_grad(ctx.weight).add_(weight_grad)
        return None, result, result if ctx.has_residual else None, None, None


class SplitAndRotate(torch.autograd.Function):
    """From [tokens, heads + 2 * kv_heads, head_dim] to the query, key and value, with RoPE and any QK norm."""

    @staticmethod
    def forward(
        ctx: Any,
        kernels: Kernels,
        projected: Tensor,
        kv_heads: int,
        eps: float,
        cos: Tensor,
        sin: Tensor,
        *weights: Tensor | None,
    ) -> tuple[Tensor, ...]:
        ctx.kernels, ctx.eps, ctx.weights, ctx.shape = kernels, eps, weights, projected.shape
        ctx.sizes = [projected.shape[1] - 2 * kv_heads, kv_heads, kv_heads]
        ctx.save_for_backward(cos, sin, None if weights[0] is None else projected)
        *turning, value = projected.split(ctx.sizes, 1)
        query, key = (kernels.rotate(x, weight, eps, cos, sin) for x, weight in zip(turning, weights, strict=True))
        return query, key, value.contiguous()  # A view would keep the whole projection alive.

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, projected = ctx.saved_tensors
        result = grads[0].new_empty(ctx.shape)
        outs, inputs = result.split(ctx.sizes, 1), [None] * 2 if projected is None else projected.split(ctx.sizes, 1)
        for part, weight in enumerate(ctx.weights):
            weight_grad = ctx.kernels.rotate_backward(grads[part], inputs[part], weight, ctx.eps, cos, sin, outs[part])
            if weight is not None:
                main_grad(weight).add_(weight_grad)
        outs[2].copy_(grads[2])
        return None, result, *[None] * 6


class SwiGLU(torch.autograd.Function):
    """`silu(gate) * up`. It keeps only its input for the backward pass: half of what autograd would."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, gate_and_up: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(gate_and_up)
        return kernels.swiglu(gate_and_up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, ctx.kernels.swiglu_backward(grad, *ctx.saved_tensors)[0]


class Float32Linear(torch.autograd.Function):
    """A narrow linear layer whose result is not rounded to the model's type: a router, or a value head."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, x: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(x)
        kernels.add_product(result := x.new_zeros(len(x), len(weight), dtype=torch.float32), x, weight.T)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        (x,) = ctx.saved_tensors
        main_grad(ctx.weight).addmm_(grad.T, x.float())
        return None, grad.to(x.dtype) @ ctx.weight, None
