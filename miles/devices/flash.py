"""Chooses the FlashAttention behind torch's operators: the newest that is installed and proves right on this GPU."""

import itertools
import logging
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch.nn import attention as registry

from miles.devices.attention import FlashKernel, Offsets, VarlenKernel
from miles.errors import MilesError

log = logging.getLogger(__name__)

Lengths = Sequence[tuple[int, int]]  # Each sequence's queries and keys.

# torch's name for each, its package, and the GPU generations that torch runs it on. FlashAttention 2 is built in.
_NEWER = (("FA3", "flash_attn_interface", (9,)), ("FA4", "flash_attn", (9, 10)))
_CHAINS = (200, 200), (1, 201), (149, 499)
_TOLERANCE = 0.02  # Rounding to bfloat16 gives about 0.004, and a wrong mask over 0.1.


class AttentionUse(NamedTuple):
    """What a layer asks of attention's kernel on one rank."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float | None = None
    window: int | None = None
    sinks: bool = False


def choose_flash(device: torch.device, generation: int, uses: Sequence[AttentionUse], may_be_newer: bool = True) -> str:
    """Returns its name. Call it once Megatron is imported."""
    if sys.modules.get("flash_attn", True) is None:  # It was hidden from Megatron.
        del sys.modules["flash_attn"]
    for name, package, generations in _NEWER:
        if may_be_newer and generation in generations and find_spec(package):
            try:
                registry.activate_flash_attention_impl(name)
                for use in uses:
                    check_flash(FlashKernel(), device, use)
                return name
            except Exception as error:  # It compiles on first use, and can fail in any way.
                log.warning("%s does not work here, so a slower FlashAttention runs: %.500r", name, error)
                if registry.current_flash_attention_impl():
                    registry.restore_flash_attention_impl()
    for use in uses:
        check_flash(FlashKernel(), device, use)
    return "FA2"


def flash_in_use() -> str:
    return registry.current_flash_attention_impl() or "FA2"


def check_flash(kernel: VarlenKernel, device: torch.device, use: AttentionUse, lengths: Lengths = _CHAINS) -> float:
    """The largest relative error of the result and its gradients."""
    queries, keys = (list(itertools.accumulate(each, initial=0)) for each in zip(*lengths, strict=True))
    query_starts, key_starts = (torch.tensor(each, dtype=torch.int32, device=device) for each in (queries, keys))
    most_queries, most_keys = (max(2, *each) for each in zip(*lengths, strict=True))
    offsets = Offsets(
        query_starts, key_starts, most_queries, most_keys, use.window and min(use.window, most_keys // 4 + 1)
    )
    generator = torch.Generator().manual_seed(0)
    shapes = [(queries[-1], use.heads)] * 2 + [(keys[-1], use.kv_heads)] * 2
    tensors = [torch.randn(*shape, use.head_dim, generator=generator).to(device, torch.bfloat16) for shape in shapes]
    tensors += [torch.linspace(2, 6, use.heads, device=device)] * use.sinks
    found = []
    for each, (grad, *inputs) in (kernel, tensors), (VarlenKernel(), [x.float() for x in tensors]):
        result, kept = each.forward(inputs, offsets, use.scale)
        found.append([result, *each.backward(grad, inputs, offsets, use.scale, result, kept)])
    error = float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(*found, strict=True)]).max())
    if not error <= _TOLERANCE:
        raise MilesError(f"Flash attention is off by {error:.1e} on this GPU. Set trainer.attention=sdpa.")
    return error
