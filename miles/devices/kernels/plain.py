"""Each kernel in plain torch: what a CPU runs, and what its fused twin must equal.

None of them knows autograd. A `count` is a tensor on the device, with how many of the first rows are in use. The rest
are never read, and hold anything.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from miles.devices.activation import SILU, Activation
from miles.devices.attention import MaskedKernel, VarlenKernel
from miles.devices.cpu_attention import CpuKernel
from miles.devices.delta_rule import DeltaKernel

AttentionKernel = CpuKernel | MaskedKernel | VarlenKernel


@dataclass(frozen=True)
class SoftmaxGradient:
    """What the gradient by a logit is made of: -p * (of_row + of_entropy * log p), and `of_target` at each target."""

    normalizer: Tensor  # Each row's log-sum-exp over the whole vocabulary.
    of_row: Tensor
    of_entropy: Tensor | None
    # For each target, in the order of their rows.
    rows: Tensor
    targets: Tensor
    of_target: Tensor
    row_starts: Tensor  # Where each row's targets start, and then their number.


class Kernels:
    """The operations of a layer and of the LM head, other than the dense products."""

    def __init__(self, attention: AttentionKernel, delta_net: DeltaKernel | None = None) -> None:
        self.attention, self.delta_net = attention, delta_net or DeltaKernel()

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """Adds to a float32 matrix, and rounds nothing to the factors' type."""
        total.addmm_(left.float(), right.float())

    def norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
        """The RMS norm of `x + residual`, that sum, and each row's scale."""
        total = x if residual is None else x + residual
        scale = _inverse_rms(total, eps)
        return (total * scale).mul_(weight).to(x.dtype), total, scale

    def norm_backward(
        self, grad: Tensor, total_grad: Tensor | None, total: Tensor, weight: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The gradient of the sum, with `total_grad` added, and the weight's in float32."""
        result, weight_grad = _undo_norm(grad, total, weight, scale)
        return (result if total_grad is None else result.add_(total_grad)).to(total.dtype), weight_grad

    def rotate(self, x: Tensor, weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
        """RoPE on [tokens, heads, head_dim], after a norm of each head if there is a weight."""
        normed = x if weight is None else (x * _inverse_rms(x, eps)).mul_(weight)
        return _turn(normed, cos, sin, 1).to(x.dtype)

    def rotate_backward(
        self, grad: Tensor, x: Tensor | None, weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor, out: Tensor
    ) -> Tensor | None:
        """Writes the gradient of `x` to `out`, and returns the weight's. Only a norm needs `x`."""
        result, weight_grad = _turn(grad, cos, sin, -1), None
        if x is not None and weight is not None:
            result, weight_grad = _undo_norm(result, x, weight, _inverse_rms(x, eps))
        out.copy_(result)
        return weight_grad

    def swiglu(
        self,
        gate_and_up: Tensor,
        shares: Tensor | None = None,
        count: Tensor | None = None,
        activation: Activation = SILU,
    ) -> Tensor:
        """Each row is also multiplied by its share, if there are any."""
        gate, up = gate_and_up[_used(count)].chunk(2, -1)
        result = F.silu(gate).mul_(up) if activation == SILU else _gated(gate, up, activation).to(up.dtype)
        return result if shares is None else _padded(result.mul_(shares[_used(count), None]), len(shares))

    def swiglu_backward(
        self,
        grad: Tensor,
        gate_and_up: Tensor,
        shares: Tensor | None = None,
        count: Tensor | None = None,
        activation: Activation = SILU,
    ) -> tuple[Tensor, Tensor | None]:
        """The gradients of `gate_and_up` and of the shares."""
        result, used, shares_grad = torch.empty_like(gate_and_up), _used(count), None
        grad, (gate, up), (gate_grad, up_grad) = grad[used], gate_and_up[used].chunk(2, -1), result[used].chunk(2, -1)
        if shares is not None:
            shares_grad = _padded((grad.float() * _gated(gate, up, activation)).sum(1), len(shares))
            grad = (grad * shares[used, None]).to(grad.dtype)
        if activation == SILU:
            torch.ops.aten.silu.out(gate, out=up_grad).mul_(grad)
            torch.ops.aten.silu_backward.grad_input(torch.mul(grad, up, out=gate_grad), gate, grad_input=gate_grad)
        else:
            with torch.enable_grad():
                gate, up = gate.detach().requires_grad_(), up.detach().requires_grad_()
                grads = torch.autograd.grad(_gated(gate, up, activation), (gate, up), grad.float())
            torch.cat(grads, -1, out=result[used])
        return result, shares_grad

    def softmax_tile(self, logits: Tensor, temperature: float, with_entropy: bool) -> tuple[Tensor, Tensor | None]:
        """Each row's log-sum-exp over some of the vocabulary, and the entropy within that part."""
        largest = logits.amax(1).float() / temperature
        exponentials = torch.add(-largest[:, None], logits, alpha=1 / temperature).exp_()
        total = exponentials.sum(1)
        entropy = total.log() - torch.xlogy(exponentials, exponentials).sum(1) / total if with_entropy else None
        return total.log() + largest, entropy

    def softmax_tile_backward(self, logits: Tensor, temperature: float, first: int, grad: SoftmaxGradient) -> Tensor:
        """The gradient of the logits of the ids from `first`. It may take their place."""
        logprobs = logits.float()
        torch.add(-grad.normalizer[:, None], logprobs, alpha=1 / temperature, out=logprobs)
        if grad.of_entropy is None:
            result = logprobs.exp_().mul_(-grad.of_row[:, None])
        else:
            result = logprobs.exp().mul_(logprobs.mul_(-grad.of_entropy[:, None]).sub_(grad.of_row[:, None]))
        places, inside = locate(range(first, first + logits.shape[1]), grad.rows, grad.targets)
        result.view(-1).index_add_(0, places, grad.of_target * inside)
        return result.to(logits.dtype)

    def take_rows(self, x: Tensor, index: Tensor, count: Tensor) -> Tensor:
        return _padded(x.index_select(0, index[_used(count)]), len(index))

    def sum_rows(self, rows: Tensor, places: Tensor, count: Tensor, out: Tensor) -> None:
        """`out[i]` becomes the sum of those of `rows[places[i]]` that are in use."""
        total = torch.zeros_like(out, dtype=torch.float32)
        for column in places.T:
            (used,) = (column < count).nonzero(as_tuple=True)
            total.index_add_(0, used, rows[column[used]].float())
        out.copy_(total)

    def grouped_product(self, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        """Multiplies the rows of `x` up to each of `ends`, from the one before, by that group's matrix."""
        result = x.new_empty(len(x), matrices.shape[2])
        for matrix, rows in zip(matrices, _groups(ends), strict=True):
            torch.mm(x[rows], matrix, out=result[rows])
        return result

    def add_grouped_biases(self, x: Tensor, biases: Tensor, ends: Tensor) -> None:
        """Adds its group's bias to each row of `x`."""
        for bias, rows in zip(biases, _groups(ends), strict=True):
            x[rows] += bias

    def add_grouped_product(self, totals: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
        """For each group's rows, adds `left.T @ right` to its float32 matrix."""
        for total, rows in zip(totals, _groups(ends), strict=True):
            if rows.stop > rows.start:
                total.addmm_(left[rows].T.float(), right[rows].float())


def locate(tile: range, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Where each target is among a tile's flattened logits, and whether it is in the tile at all."""
    columns = targets.clamp(tile.start, tile.stop - 1)
    return rows * len(tile) + columns - tile.start, columns == targets


def _gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    gate, up, limit = gate.float(), up.float(), activation.limit
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    inner = gate * (activation.slope + activation.cubic * gate.square() if activation.cubic else activation.slope)
    return gate * inner.sigmoid() * (up + activation.offset)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()


def _undo_norm(grad: Tensor, x: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    scaled = grad * scale
    products = scaled * x
    along = (products @ weight.float())[..., None] * scale.square() / len(weight)
    return scaled.mul_(weight).addcmul_(x, along, value=-1), products.flatten(0, -2).sum(0)


def _turn(x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    result = x * cos
    (first, second), (new_first, new_second) = x.chunk(2, -1), result.chunk(2, -1)
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return result


def _used(count: Tensor | None) -> slice:
    return slice(None if count is None else int(count))


def _padded(rows: Tensor, length: int) -> Tensor:
    return rows.resize_(length, *rows.shape[1:])


def _groups(ends: Tensor) -> list[slice]:
    stops = ends.tolist()
    return list(map(slice, [0, *stops], stops))
