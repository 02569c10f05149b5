"""Linear layers through oneDNN, which is faster than torch's default for the few rows of a decode step."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookType, plugin_hook
from torch import Tensor

from miles.devices.sglang_cpu.product import multiply, suits

_AVAILABLE = torch.backends.mkldnn.is_available()


@plugin_hook("sglang.srt.layers.quantization.unquant.UnquantizedLinearMethod.apply", HookType.AROUND)
def linear(original: Callable[..., Tensor], self: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (_AVAILABLE and suits(x, layer.weight)):
        return original(self, layer, x, bias)
    result = multiply(x, layer.weight, bias)
    # The widest result, of the gate and up projections, goes only into the activation, which takes any strides.
    return result if type(layer).__name__ == "MergedColumnParallelLinear" else result.contiguous()


@plugin_hook("sglang.srt.layers.logits_processor.LogitsProcessor._compute_lm_head", HookType.AROUND)
def lm_head(
    original: Callable[..., Tensor], self: Any, hidden: Tensor, head: Any, embedding_bias: Any = None, **options: Any
) -> Tensor:
    plain = hasattr(head, "weight") and not hasattr(head, "set_lora") and embedding_bias is None
    if plain and _AVAILABLE and suits(hidden, head.weight):
        return multiply(hidden, head.weight).contiguous()
    return original(self, hidden, head, embedding_bias, **options)
