"""Makes a model that SGLang 0.5.23 has just built compute what its `ModelSpec` says, and load its published tensors."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from miles.engine.adapter import Gates, Loaders, add_adapter
from miles.engine.images import add_tower
from miles.models.mixers import Attention
from miles.models.spec import ModelSpec, Names

_TEXT_MODEL = Names()

NamedTensors = Iterable[tuple[str, Tensor]]


class _NoRope(torch.nn.Module):
    """What stands in for the rotary embedding of a layer that has none."""

    def forward(self, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        return query, key


def adapt(module: Any, model: ModelSpec, dtype: torch.dtype, gates: Gates | None = None) -> None:
    for layer, built in zip(model.layers, module.model.layers, strict=True):
        if isinstance(layer.mixer, Attention):
            _adapt_attention(getattr(built, "self_attn", built), layer.mixer, dtype)
    load, of_adapter = module.load_weights, Loaders()
    if model.adapter:
        from sglang.srt.runtime_context import get_parallel

        of_adapter = add_adapter(module, model, get_parallel().tp_size, get_parallel().tp_rank, gates)
    ours = of_adapter | (add_tower(module, model.tower) if model.tower else {})
    module.load_weights = lambda tensors: load(_of_text_model(_without(ours, tensors, model.names), model.names))


def backend_window(model: ModelSpec, backends: Sequence[str]) -> int | None:
    """The window that the attention backends for prefill and decode are told, for which they gather keys.

    Most add the token itself. Triton's decode does not, and its prefill masks a key too many by the layer's own window.
    """
    window = max(layer.mixer.window or 0 for layer in model.layers)
    if not window:
        return None
    return window if set(backends) == {"triton"} else window - 1


def _adapt_attention(built: Any, mixer: Attention, dtype: torch.dtype) -> None:
    """The classes for Llama, Mistral and Qwen know no window. SGLang's do not count the token itself."""
    built.attn.sliding_window_size = mixer.window - 1 if mixer.window else -1
    if mixer.rope is None:
        built.rotary_emb = _NoRope()
    if mixer.sinks and dtype == torch.float32:  # It makes them in bfloat16.
        built.sinks.data = built.sinks.data.float()


def _without(loaders: Loaders, tensors: NamedTensors, names: Names) -> Iterator[tuple[str, Tensor]]:
    """It loads those that it leaves out."""
    for name, tensor in tensors:
        if load := loaders.get(name) or loaders.get(names.published(name)):
            load(tensor)
        else:
            yield name, tensor


def _of_text_model(tensors: NamedTensors, names: Names) -> Iterator[tuple[str, Tensor]]:
    for stored, tensor in tensors:
        if (name := names.published(stored)).startswith(names.untrained):
            continue
        own = _TEXT_MODEL.head if name == names.head else _TEXT_MODEL.body + name.removeprefix(names.body)
        # On all ranks but the first, SGLang zeroes this one in place, which may be in the sender's memory.
        yield own, tensor.clone() if name.endswith(".down_proj_bias") else tensor
