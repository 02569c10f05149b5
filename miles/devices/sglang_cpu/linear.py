"""Linear layers through oneDNN, which is faster than torch's default for the few rows of a decode step."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookType, plugin_hook
from torch import Tensor

_AVAILABLE = torch.backends.mkldnn.is_available()


def _suits(x: Tensor, weight: Tensor) -> bool:
    return _AVAILABLE and x.dim() == 2 and len(x) > 0 and x.dtype == weight.dtype == torch.float32


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@plugin_hook("sglang.srt.layers.quantization.unquant.UnquantizedLinearMethod.apply", HookType.AROUND)
def linear(original: Callable[..., Tensor], self: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return multiply(x, layer.weight, bias) if _suits(x, layer.weight) else original(self, layer, x, bias)


@plugin_hook("sglang.srt.layers.logits_processor.LogitsProcessor._compute_lm_head", HookType.AROUND)
def lm_head(
    original: Callable[..., Tensor], self: Any, hidden: Tensor, head: Any, embedding_bias: Any = None, **options: Any
) -> Tensor:
    plain = hasattr(head, "weight") and not hasattr(head, "set_lora") and embedding_bias is None
    if plain and _suits(hidden, head.weight):
        return multiply(hidden, head.weight)
    return original(self, hidden, head, embedding_bias, **options)
