"""Loads the GPU's kernels for a delta net, and compares them with their twin."""

import importlib
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from miles.devices.delta_rule import Bounds, DeltaKernel
from miles.errors import MilesError

# The kernels are tuned on the first lengths that they meet, so one of these is as long as a reply.
_LENGTHS = 4000, 1, 64, 149
_TOLERANCE = {torch.bfloat16: 0.02, torch.float32: 1e-5}
_ADVICE = "Run scripts/setup.sh for the locked fla-core and Triton. With model.dtype=float32, the trainer uses neither."


class DeltaUse(NamedTuple):
    """What a layer asks of a delta net's kernels on one rank."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int


def choose_delta_kernel(device: torch.device, uses: Sequence[DeltaUse]) -> DeltaKernel:
    """Only a model that has delta nets loads fla-core."""
    if not uses:
        return DeltaKernel()
    print("Checking fla-core's kernels. On a new machine, building and tuning them takes minutes.", flush=True)
    try:
        kernel = load_fla()
        for use in uses:
            check_delta_kernel(kernel, device, use)
    except (MilesError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # It compiles on first use, and can fail in any way.
        raise MilesError(f"The delta net's kernels do not run on this GPU: {error!r:.500}. {_ADVICE}") from error
    return kernel


def load_fla() -> DeltaKernel:
    if sys.modules.get("fla", True) is None:  # It was hidden from transformers.
        del sys.modules["fla"]
    return importlib.import_module("miles.devices.kernels.fla").FlaKernel()


def check_delta_kernel(
    kernel: DeltaKernel,
    device: torch.device,
    use: DeltaUse,
    lengths: Sequence[int] = _LENGTHS,
    dtype: torch.dtype = torch.bfloat16,
) -> float:
    """The largest relative error of the results and their gradients."""
    bounds = Bounds.of(lengths, lambda tensor: tensor.to(device))
    inputs = [x.to(device) for x in _random_inputs(use, lengths, dtype)]
    ours, twins = _both_passes(kernel, inputs, bounds), _both_passes(DeltaKernel(), [x.float() for x in inputs], bounds)
    error = float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(ours, twins, strict=True)]).max())
    if not error <= _TOLERANCE[dtype]:
        raise MilesError(f"The delta net's kernels are off by {error:.1e} on this GPU. {_ADVICE}")
    return error


def _random_inputs(use: DeltaUse, lengths: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
    """In the types that a layer gives them. The decay is slow, so that a lost state shows."""
    generator, tokens = torch.Generator().manual_seed(0), sum(lengths)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    channels = 2 * use.key_heads * use.key_dim + use.value_heads * use.value_dim
    mixed, taps = random(tokens, channels).to(dtype), (random(channels, use.taps) / 2).to(dtype)
    decay, strength = -0.02 * random(tokens, use.value_heads).abs(), random(tokens, use.value_heads).sigmoid().to(dtype)
    states, last_grad = random(2, len(lengths), use.value_heads, use.key_dim, use.value_dim) / 8
    return [mixed, taps, decay, strength, states, random(tokens, use.value_heads, use.value_dim).to(dtype), last_grad]


def _both_passes(kernel: DeltaKernel, given: Sequence[Tensor], bounds: Bounds) -> list[Tensor]:
    """`given` ends with the gradients of the result and of the last states."""
    mixed, taps, decay, strength, states = inputs = [x.detach().requires_grad_() for x in given[:-2]]
    _, heads, key_dim, value_dim = states.shape
    keys = (len(taps) - heads * value_dim) // 2
    with torch.enable_grad():
        query, key, value = kernel.convolve(mixed, taps).split([keys, keys, heads * value_dim], 1)
        by_head = query.unflatten(1, (-1, key_dim)), key.unflatten(1, (-1, key_dim)), value.unflatten(1, (heads, -1))
        results = kernel.recur(*by_head, decay, strength, states, bounds)
    return [*(x.detach() for x in results), *torch.autograd.grad(results, inputs, given[-2:])]
