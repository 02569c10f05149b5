"""The kernels for bfloat16 on a GPU. Each passes over its tensors once, and none makes the host wait."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from triton import cdiv, next_power_of_2

from miles.devices.activation import SILU, Activation
from miles.devices.kernels import programs
from miles.devices.kernels.plain import Kernels, SoftmaxGradient

_ROWS = 8  # That one program takes, where it loops over their columns or adds up a weight's gradient.
_COLUMNS = 256
_HEADS = 32
_SQUARE = 128
_LOGITS = 2048
_ALIGNED = 8  # Elements in the 16 bytes by which torch's grouped product wants its rows aligned.


class FusedKernels(Kernels):
    """The kernels in Triton. Their contracts are those of the plain ones."""

    def launch(self, program: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        if all(grid):
            program[grid](*arguments, **constants)

    def add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if left.numel() and right.numel():
            torch.addmm(total, left, right, out_dtype=torch.float32, out=total)

    def norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
        x, residual = x.contiguous(), _contiguous(residual)
        normed, scale = torch.empty_like(x), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
        total = None if residual is None else torch.empty_like(x)
        self.launch(programs.norm, (scale.numel(),), x, residual, weight, normed, total, scale, eps, **_row(weight))
        return normed, x if total is None else total, scale

    def norm_backward(
        self, grad: Tensor, total_grad: Tensor | None, total: Tensor, weight: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        grid = (cdiv(scale.numel(), _ROWS),)
        result, parts = torch.empty_like(total), scale.new_empty(*grid, len(weight))
        tensors = grad.contiguous(), _contiguous(total_grad), total, weight, scale, result, parts
        self.launch(programs.norm_backward, grid, *tensors, scale.numel(), ROWS=_ROWS, **_row(weight))
        return result, parts.sum(0)

    def rotate(self, x: Tensor, weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor) -> Tensor:
        result, length = x.new_empty(x.shape), len(x) * x.shape[1]
        self.launch(programs.rotate, (cdiv(length, _HEADS),), x, weight, cos, sin, result, eps, length, **_heads(x))
        return result

    def rotate_backward(
        self, grad: Tensor, x: Tensor | None, weight: Tensor | None, eps: float, cos: Tensor, sin: Tensor, out: Tensor
    ) -> Tensor | None:
        assert x is None or x.stride() == out.stride()
        length = len(out) * out.shape[1]
        grid = (cdiv(length, _HEADS),)
        parts = None if weight is None else cos.new_empty(*grid, len(weight))
        tensors = grad.contiguous(), x, weight, cos, sin, out, parts
        self.launch(programs.rotate_backward, grid, *tensors, eps, length, **_heads(out))
        return None if parts is None else parts.sum(0)

    def swiglu(
        self,
        gate_and_up: Tensor,
        shares: Tensor | None = None,
        count: Tensor | None = None,
        activation: Activation = SILU,
    ) -> Tensor:
        result = gate_and_up.new_empty(*gate_and_up.shape[:-1], gate_and_up.shape[-1] // 2)
        self._by_rows(
            programs.swiglu, result, gate_and_up.contiguous(), shares, count, result, len(result), **_gate(activation)
        )
        return result

    def swiglu_backward(
        self,
        grad: Tensor,
        gate_and_up: Tensor,
        shares: Tensor | None = None,
        count: Tensor | None = None,
        activation: Activation = SILU,
    ) -> tuple[Tensor, Tensor | None]:
        result = gate_and_up.new_empty(gate_and_up.shape)
        shares_grad = None if shares is None else torch.empty_like(shares)
        tensors = grad.contiguous(), gate_and_up.contiguous(), shares, count, result, shares_grad
        self._by_rows(programs.swiglu_backward, grad, *tensors, len(grad), **_gate(activation))
        return result, shares_grad

    def softmax_tile(self, logits: Tensor, temperature: float, with_entropy: bool) -> tuple[Tensor, Tensor | None]:
        rows, width = logits.shape
        normalizer = logits.new_empty(rows, dtype=torch.float32)
        entropy = torch.empty_like(normalizer) if with_entropy else None
        self.launch(programs.softmax_tile, (rows,), logits, normalizer, entropy, 1 / temperature, width, BLOCK=_LOGITS)
        return normalizer, entropy

    def softmax_tile_backward(self, logits: Tensor, temperature: float, first: int, grad: SoftmaxGradient) -> Tensor:
        rows, width = logits.shape
        tensors = logits, grad.normalizer, grad.of_row, grad.of_entropy, grad.targets, grad.of_target, grad.row_starts
        grid = rows, cdiv(width, _LOGITS)
        self.launch(programs.softmax_tile_backward, grid, *tensors, 1 / temperature, first, width, BLOCK=_LOGITS)
        return logits

    def take_rows(self, x: Tensor, index: Tensor, count: Tensor) -> Tensor:
        result = x.new_empty(len(index), x.shape[1])
        self._by_rows(programs.take_rows, result, x.contiguous(), index, count, result)
        return result

    def sum_rows(self, rows: Tensor, places: Tensor, count: Tensor, out: Tensor) -> None:
        width, block = rows.shape[1], 4 * _COLUMNS
        grid = len(out), cdiv(width, block)
        self.launch(programs.sum_rows, grid, rows, places, count, out, TERMS=places.shape[1], WIDTH=width, BLOCK=block)

    def grouped_product(self, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        if any(size % _ALIGNED for size in matrices.shape[1:]):
            return super().grouped_product(x, matrices, ends)
        return F.grouped_mm(x, matrices, offs=ends)

    def add_grouped_biases(self, x: Tensor, biases: Tensor, ends: Tensor) -> None:
        assert x.is_contiguous()
        self._by_rows(
            programs.add_grouped_biases, x, x, biases, ends, GROUPS=len(ends), SLOTS=next_power_of_2(len(ends))
        )

    def add_grouped_product(self, totals: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
        """torch's grouped product gives only bfloat16."""
        groups, height, width = totals.shape
        grid = cdiv(width, _SQUARE), cdiv(height, _SQUARE), groups
        sizes = {"HEIGHT": height, "WIDTH": width, "BLOCK": _SQUARE, "ROWS": 64, "num_warps": 8, "num_stages": 3}
        self.launch(programs.add_grouped_product, grid, totals, left, right, ends, **sizes)

    def _by_rows(self, program: Any, like: Tensor, *arguments: Any, **constants: Any) -> None:
        sizes = {"WIDTH": like.shape[-1], "BLOCK": _COLUMNS, "ROWS": _ROWS}
        self.launch(program, (cdiv(len(like), _ROWS),), *arguments, **sizes, **constants)


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _gate(activation: Activation) -> dict[str, float | None]:
    return {name.upper(): value for name, value in vars(activation).items()}


def _row(weight: Tensor) -> dict[str, int]:
    """For a program that holds a whole row."""
    block = next_power_of_2(len(weight))
    return {"WIDTH": len(weight), "BLOCK": block, "num_warps": min(16, max(1, block // 512))}


def _heads(x: Tensor) -> dict[str, int]:
    half = x.shape[2] // 2
    assert x.stride()[1:] == (2 * half, 1)
    return {"STRIDE": x.stride(0), "HEADS": x.shape[1], "HALF": half, "BLOCK": next_power_of_2(half), "ROWS": _HEADS}
