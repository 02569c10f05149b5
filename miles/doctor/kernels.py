"""Each of a device's kernels against its plain twin, which gets the same inputs in float32.

No size is a power of two, and the rows of a buffer that are not in use hold NaN.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from miles.devices.activation import GELU, SILU, Activation
from miles.devices.attention import VarlenKernel
from miles.devices.delta_check import DeltaUse, check_delta_kernel
from miles.devices.flash import AttentionUse, check_flash, flash_in_use
from miles.devices.kernels.plain import Kernels, SoftmaxGradient
from miles.devices.runtime import Device
from miles.doctor.findings import Finding, attempt, require

HEADS = 6, 2, 96
_USES = AttentionUse(*HEADS), AttentionUse(*HEADS, scale=0.07, window=50, sinks=True)
_ROWS, _WIDTH, _USED = 21, 328, 13
# FlashAttention 4 builds another kernel for each of these: long chains, one short one, and very many.
_CHAINS = [(200, 200), (1, 201), (149, 499)], [(1, 5)], [(3, 20)] * 300
# The heads are those of the small Qwen3.5 in `models`, so that their kernels are tuned once.
_DELTA_NET = DeltaUse(key_heads=2, value_heads=4, key_dim=128, value_dim=128, taps=4)
_RECURRING = [150, 1, 64, 21], [1]
_CLAMPED = Activation(slope=1.702, offset=1.0, limit=0.75)  # Exact in bfloat16, so some inputs lie on the limit.
_TOLERANCE = {"bfloat16": 0.01, "float32": 1e-5}  # Of a result's norm.

_Random = Callable[..., Tensor]
_Results = Iterator[Tensor | None]


def check_kernels(device: Device, dtype: str) -> Iterator[Finding]:
    kernels = functools.cache(lambda: device.kernels(dtype, _USES))

    def attention() -> str:
        if not isinstance(kernel := kernels().attention, VarlenKernel):
            return "it runs under a mask here, through torch's SDPA"
        error = max(check_flash(kernel, device.torch_device, use, lengths) for use in _USES for lengths in _CHAINS)
        return f"{flash_in_use()} is within {error:.1e} of its twin"

    def compare(case: Callable[[Kernels, _Random], _Results]) -> str:
        sides = (kernels(), getattr(torch, dtype)), (Kernels(VarlenKernel()), torch.float32)
        ours, twins = ([*case(each, _random(device, dtype, kind))] for each, kind in sides)
        pairs = [(a, b) for a, b in zip(ours, twins, strict=True) if a is not None and b is not None]
        errors = [float((a.float() - b).norm() / b.norm()) for a, b in pairs]
        require(all(each <= _TOLERANCE[dtype] for each in errors), f"its results are off by {errors} of its twin's")
        return f"within {max(errors):.1e} of its twin"

    yield attempt("attention", attention)
    for name, case in CASES.items():
        yield attempt(name, functools.partial(compare, case))


def check_delta_net(device: Device, dtype: str) -> str:
    kernel, kind = device.kernels(dtype, [_DELTA_NET]).delta_net, getattr(torch, dtype)
    error = max(check_delta_kernel(kernel, device.torch_device, _DELTA_NET, each, kind) for each in _RECURRING)
    return f"within {error:.1e} of its twin"


def _random(device: Device, rounded_to: str, dtype: torch.dtype) -> _Random:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(getattr(torch, rounded_to)).to(device.torch_device, dtype)

    return random


def _integers(like: Tensor, values: Sequence[object], dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=like.device)


def _partly_used(rows: Tensor) -> tuple[Tensor, Tensor]:
    rows[_USED:] = torch.nan
    return rows, _integers(rows, [_USED], torch.int32)


def _product(kernels: Kernels, random: _Random) -> _Results:
    """A sum that was rounded to bfloat16 would lose the product, beside the large number."""
    total = random(40, _WIDTH).float() + 4096
    kernels.add_product(total[8:], random(_ROWS, 32).T, random(_ROWS, _WIDTH))
    yield total - 4096


def _norm_factors(random: _Random, size: int) -> tuple[Tensor, Tensor]:
    """In the model's type, and in float32, as a norm that adds 1 has them."""
    return random(size), random(size).float() / 8 + 1


def _norm(kernels: Kernels, random: _Random) -> _Results:
    for has_residual, weight in itertools.product([False, True], _norm_factors(random, _WIDTH)):
        x, residual, grad, total_grad = (random(_ROWS, 1, _WIDTH) for _ in range(4))
        normed, total, scale = kernels.norm(x, residual if has_residual else None, weight, 0.1)
        yield from (normed, total, scale)
        yield from kernels.norm_backward(grad, total_grad if has_residual else None, total, weight, scale)


def _rotation(kernels: Kernels, random: _Random) -> _Results:
    heads, _, size = HEADS
    angles = random(_ROWS, 1, size // 2).float()
    turn = angles.cos().repeat(1, 1, 2), angles.sin()
    for weight in None, *_norm_factors(random, size):
        x, out = random(_ROWS, heads + 3, size)[:, 1:-2], random(_ROWS, heads + 3, size)
        yield kernels.rotate(x, weight, 0.1, *turn)
        yield kernels.rotate_backward(random(*x.shape), None if weight is None else x, weight, 0.1, *turn, out[:, 1:-2])
        yield out


def _gate(activation: Activation, kernels: Kernels, random: _Random) -> _Results:
    x, grad, shares = random(_ROWS, 2 * _WIDTH), random(_ROWS, _WIDTH), random(_ROWS).float()
    yield kernels.swiglu(x[:, None], activation=activation)
    yield from kernels.swiglu_backward(grad[:, None], x[:, None], activation=activation)
    x, count = _partly_used(x)
    inputs = x, shares, count, activation
    for result in kernels.swiglu(*inputs), *kernels.swiglu_backward(grad, *inputs):
        yield None if result is None else result[:_USED]


def _cross_entropy(kernels: Kernels, random: _Random) -> _Results:
    """Row 0 has three targets, row 1 none, and row 2 one in another tile. Row 3 is nearly sure of its own."""
    for with_entropy in False, True:
        logits = 4 * random(4, 2500)
        logits[3, 7] = 20
        normalizer, entropy = kernels.softmax_tile(logits, 0.7, with_entropy)
        rows, targets = _integers(logits, [0, 0, 0, 2, 3]), _integers(logits, [100, 2599, 100, 2600, 107])
        of_target, starts = random(5).float(), _integers(logits, [0, 3, 3, 4, 5], torch.int32)
        of_row = torch.zeros_like(normalizer).index_add_(0, rows, of_target)
        of_entropy = random(4).float() if with_entropy else None
        gradient = SoftmaxGradient(normalizer + 0.05, of_row, of_entropy, rows, targets, of_target, starts)
        result = kernels.softmax_tile_backward(logits, 0.7, 100, gradient)
        yield from (normalizer, entropy, result)


def _expert_rows(kernels: Kernels, random: _Random) -> _Results:
    rows, count = _partly_used(random(_ROWS, _WIDTH))
    yield kernels.take_rows(rows, _integers(rows, [5 * i % _USED for i in range(_ROWS)]), count)[:_USED]
    places = _integers(rows, [[0, 12, 3], [13, 1, 20], [99, 14, 15], [4, 5, 6]])
    kernels.sum_rows(rows, places, count, out := random(4, _WIDTH))
    yield out


def _expert_products(kernels: Kernels, random: _Random) -> _Results:
    """One group is empty, and one is longer than a kernel's tile."""
    left, right, matrices = random(170, 136), random(170, _WIDTH), random(4, 136, _WIDTH)
    left[151:] = right[151:] = torch.nan
    ends, totals = _integers(left, [3, 3, 150, 151], torch.int32), random(4, 136, _WIDTH).float()
    yield kernels.grouped_product(left, matrices, ends)[:151]
    yield kernels.grouped_product(right, matrices.mT, ends)[:151]
    kernels.add_grouped_product(totals, left, right, ends)
    yield from totals


def _expert_biases(kernels: Kernels, random: _Random) -> _Results:
    """Their gradient is a product with a column of ones."""
    rows, totals = random(170, _WIDTH), random(5, _WIDTH, 1).float()
    rows[151:], ends = torch.nan, _integers(rows, [3, 3, 16, 150, 151], torch.int32)
    kernels.add_grouped_biases(rows, random(5, _WIDTH), ends)
    yield rows[:151]
    kernels.add_grouped_product(totals, rows, rows.new_ones(170, 1), ends)
    yield from totals


CASES: dict[str, Callable[[Kernels, _Random], _Results]] = {
    "weight gradients": _product,
    "norm": _norm,
    "RoPE": _rotation,
    "SwiGLU": functools.partial(_gate, SILU),
    "GELU": functools.partial(_gate, GELU),
    "clamped gate": functools.partial(_gate, _CLAMPED),
    "cross-entropy": _cross_entropy,
    "experts' rows": _expert_rows,
    "experts' products": _expert_products,
    "experts' biases": _expert_biases,
}
