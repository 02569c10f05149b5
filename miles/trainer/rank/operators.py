"""The device's kernels as operators that autograd knows.

Each adds its weights' gradients straight to Megatron's float32 buffer, and gives autograd none.
A frozen weight has no buffer.
"""

from typing import Any

import torch
from torch import Tensor

from miles.devices.activation import Activation
from miles.devices.kernels.plain import Kernels


def main_grad(weight: Any) -> Tensor:
    """The buffer to add a weight's gradient to, in a backward pass.

    Megatron's hook on the weight, which starts the reduction among ranks, insists on a `grad`. It then drops it unread.
    """
    weight.grad = weight.new_zeros(()).expand_as(weight)
    weight.grad_added_to_main_grad, weight.zero_out_wgrad = True, False
    return weight.main_grad


def norm_factors(weight: Tensor | None, adds_one: bool) -> Any:
    """The 1 is added in float32, and never stored."""
    return weight.float() + 1 if adds_one and weight is not None else weight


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
        ctx: Any, kernels: Kernels, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, adds_one: bool
    ) -> tuple[Tensor, Tensor]:
        normed, total, scale = kernels.norm(x, residual, norm_factors(weight, adds_one), eps)
        ctx.kernels, ctx.weight, ctx.adds_one, ctx.has_residual = kernels, weight, adds_one, residual is not None
        ctx.save_for_backward(total, scale)
        ctx.set_materialize_grads(False)
        return normed, total

    @staticmethod
    def backward(ctx: Any, grad: Tensor, total_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        total, scale = ctx.saved_tensors
        factors = norm_factors(ctx.weight, ctx.adds_one)
        result, weight_grad = ctx.kernels.norm_backward(grad, total_grad, total, factors, scale)
        if ctx.weight.requires_grad:
            main_grad(ctx.weight).add_(weight_grad)
        return None, result, result if ctx.has_residual else None, None, None, None


class SplitAndRotate(torch.autograd.Function):
    """From [tokens, heads + 2 * kv_heads, head_dim] to the query, key and value, with RoPE and any QK norm."""

    @staticmethod
    def forward(
        ctx: Any,
        kernels: Kernels,
        projected: Tensor,
        kv_heads: int,
        eps: float,
        adds_one: bool,
        cos: Tensor,
        sin: Tensor,
        *weights: Tensor | None,
    ) -> tuple[Tensor, ...]:
        ctx.kernels, ctx.eps, ctx.weights, ctx.shape = kernels, eps, weights, projected.shape
        ctx.factors = [norm_factors(weight, adds_one) for weight in weights]
        ctx.sizes = [projected.shape[1] - 2 * kv_heads, kv_heads, kv_heads]
        ctx.save_for_backward(cos, sin, None if weights[0] is None else projected)
        *turning, value = projected.split(ctx.sizes, 1)
        query, key = (kernels.rotate(x, own, eps, cos, sin) for x, own in zip(turning, ctx.factors, strict=True))
        return query, key, value.contiguous()  # A view would keep the whole projection alive.

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, projected = ctx.saved_tensors
        result = grads[0].new_empty(ctx.shape)
        outs, inputs = result.split(ctx.sizes, 1), [None] * 2 if projected is None else projected.split(ctx.sizes, 1)
        for part, (weight, own) in enumerate(zip(ctx.weights, ctx.factors, strict=True)):
            weight_grad = ctx.kernels.rotate_backward(grads[part], inputs[part], own, ctx.eps, cos, sin, outs[part])
            if weight is not None and weight.requires_grad:
                main_grad(weight).add_(weight_grad)
        outs[2].copy_(grads[2])
        return None, result, *[None] * 7


class Rotate(torch.autograd.Function):
    """RoPE alone, on all of [tokens, heads, dim]."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(cos, sin)
        return kernels.rotate(x.clone(memory_format=torch.contiguous_format), None, 0.0, cos, sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, None]:
        ctx.kernels.rotate_backward(grad, None, None, 0.0, *ctx.saved_tensors, result := grad.new_empty(grad.shape))
        return None, result, None, None


class SwiGLU(torch.autograd.Function):
    """A gate's activation times `up`. It keeps only its input for the backward pass: half of what autograd would."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, gate_and_up: Tensor, activation: Activation) -> Tensor:
        ctx.kernels, ctx.activation = kernels, activation
        ctx.save_for_backward(gate_and_up)
        return kernels.swiglu(gate_and_up, activation=activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, ctx.kernels.swiglu_backward(grad, *ctx.saved_tensors, activation=ctx.activation)[0], None


class Linear(torch.autograd.Function):
    """A linear layer that is whole on each rank, for [tokens, inputs]."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, x: Tensor, weight: Tensor) -> Tensor:
        ctx.kernels, ctx.weight = kernels, weight
        ctx.save_for_backward(x)
        return x @ weight.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        if ctx.weight.requires_grad:
            ctx.kernels.add_product(main_grad(ctx.weight), grad.T, *ctx.saved_tensors)
        return None, grad @ ctx.weight, None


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
        if ctx.weight.requires_grad:
            main_grad(ctx.weight).addmm_(grad.T, x.float())
        return None, grad.to(x.dtype) @ ctx.weight, None
