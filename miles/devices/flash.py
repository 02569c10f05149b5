"""Chooses the FlashAttention behind torch's operators: the newest that is installed and proves right on this GPU."""

import itertools
import logging
import sys
from collections.abc import Sequence
from importlib.util import find_spec

import torch
from torch.nn import attention as registry

from miles.devices.attention import FlashKernel, Offsets, VarlenKernel
from miles.errors import MilesError

log = logging.getLogger(__name__)

Heads = tuple[int, int, int]  # Of queries, and of keys; and their size.
Lengths = Sequence[tuple[int, int]]  # Each sequence's queries and keys.

# torch's name for each, its package, and the GPU generations that torch runs it on. FlashAttention 2 is built in.
_NEWER = (("FA3", "flash_attn_interface", (9,)), ("FA4", "flash_attn", (9, 10)))
_CHAINS = (200, 200), (1, 201), (149, 499)
_TOLERANCE = 0.02  # Rounding to bfloat16 gives about 0.004, and a wrong mask over 0.1.


def choose_flash(device: torch.device, generation: int, heads: Heads, may_be_newer: bool = True) -> str:
    """Returns its name. Call it once Megatron is imported."""
    if sys.modules.get("flash_attn", True) is None:  # It was hidden from Megatron.
        del sys.modules["flash_attn"]
    for name, package, generations in _NEWER:
        if may_be_newer and generation in generations and find_spec(package):
            try:
                registry.activate_flash_attention_impl(name)
                check_flash(FlashKernel(), device, heads)
                return name
            except Exception as error:  # It compiles on first use, and can fail in any way.
                log.warning("%s does not work here, so a slower FlashAttention runs: %.500r", name, error)
                if registry.current_flash_attention_impl():
                    registry.restore_flash_attention_impl()
    check_flash(FlashKernel(), device, heads)
    return "FA2"


def flash_in_use() -> str:
    return registry.current_flash_attention_impl() or "FA2"


def check_flash(kernel: VarlenKernel, device: torch.device, heads: Heads, lengths: Lengths = _CHAINS) -> float:
    """The largest relative error of the result and its gradients."""
    queries, keys = (list(itertools.accumulate(each, initial=0)) for each in zip(*lengths, strict=True))
    query_starts, key_starts = (torch.tensor(each, dtype=torch.int32, device=device) for each in (queries, keys))
    offsets = Offsets(query_starts, key_starts, *(max(2, *each) for each in zip(*lengths, strict=True)))
    generator, (count, kv_count, size) = torch.Generator().manual_seed(0), heads
    shapes = (queries[-1], count), (queries[-1], count), (keys[-1], kv_count), (keys[-1], kv_count)
    tensors = [torch.randn(*shape, size, generator=generator).to(device, torch.bfloat16) for shape in shapes]
    found = []
    for each, (grad, *inputs) in (kernel, tensors), (VarlenKernel(), [x.float() for x in tensors]):
        result, kept = each.forward(inputs, offsets)
        found.append([result, *each.backward(grad, inputs, offsets, result, kept)])
    error = float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(*found, strict=True)]).max())
    if not error <= _TOLERANCE:
        raise MilesError(f"Flash attention is off by {error:.1e} on this GPU. Set trainer.attention=sdpa.")
    return error
