"""Attention for the new tokens of one request, whose keys and values are in the cache."""

import torch
import torch.nn.functional as F
from torch import Tensor


def attend(
    query: Tensor, keys: Tensor, values: Tensor, slots: Tensor, scale: float, window: int | None, sinks: Tensor | None
) -> Tensor:
    """`query` is [tokens, heads, head_dim], for the last of `slots`. The caches are [slots, kv_heads, head_dim]."""
    slots = slots[-(len(query) + window - 1) :] if window else slots
    own = [cache.index_select(0, slots).to(query.dtype) for cache in (keys, values)]
    mask, cached = None, len(slots) - len(query)
    if cached or sinks is not None or (window and window < len(slots)):
        mask = torch.ones(len(query), len(slots), dtype=torch.bool).tril(cached)
        mask = mask.triu(cached - window + 1) if window else mask
    if mask is not None and sinks is not None:  # One more key and value of zeros, whose score the mask gives.
        own = [F.pad(each, (0, 0, 0, 0, 0, 1)) for each in own]
        mask = F.pad(mask.to(query.dtype).log(), (0, 1)).repeat(1, len(sinks), 1, 1)
        mask[..., -1] = sinks[:, None]
    q, k, v = (each.transpose(0, 1)[None] for each in (query, *own))
    result = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
    return result[0].transpose(0, 1)
