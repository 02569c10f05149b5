"""Attention for one new token of each request, which reads the KV cache in place.

Copying each request's keys and values out of the cache, as SDPA needs, takes longer than the attention itself.
"""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta state")


class DecodeAttention:
    """The attention of one decode step, for all of its layers that have the same window.

    Request `i` reads `slots[i, :lengths[i]]` of caches shaped like `cache`, or the last `window` of those.
    """

    def __init__(self, slots: Tensor, lengths: Tensor, heads: int, cache: Tensor, window: int | None = None) -> None:
        size, kv_heads, _ = cache.shape
        if window and window < slots.shape[1]:
            slots = slots.gather(1, (lengths[:, None] - window).clamp(min=0) + torch.arange(window))
            lengths = lengths.clamp(max=window)
        valid = torch.arange(slots.shape[1]) < lengths[:, None]
        slots = torch.where(valid, slots, size).sort().values  # A sparse row lists its columns in order.
        slots = torch.where(valid, slots, slots[:, :1])  # Padding: a stale slot could hold NaN.
        # For each head of each request, its rows in the cache, which has one for each slot and KV head.
        self._rows = (slots[:, None] * kv_heads + torch.arange(heads)[:, None] // (heads // kv_heads)).flatten(0, 1)
        self._places = valid.repeat_interleave(heads, 0).flatten().nonzero()[:, 0]
        self._scores = torch.full(self._rows.shape, -torch.inf)
        self._pattern = torch.sparse_csr_tensor(
            F.pad(lengths.repeat_interleave(heads).cumsum(0), (1, 0)),
            self._rows.flatten()[self._places],
            torch.zeros(len(self._places)),
            (len(self._rows), size * kv_heads),
            check_invariants=False,
        )

    def __call__(
        self, query: Tensor, keys: Tensor, values: Tensor, scale: float, sinks: Tensor | None = None
    ) -> Tensor:
        """`query` is [requests, heads, head_dim], and the caches are [slots, kv_heads, head_dim], all in float32."""
        scores = torch.sparse.sampled_addmm(self._pattern, query.flatten(0, 1), keys.flatten(0, 1).T, alpha=scale)
        self._scores.view(-1).index_copy_(0, self._places, scores.values())
        weights = self._scores.softmax(-1)
        if sinks is not None:
            weights *= (self._scores.logsumexp(-1) - sinks.repeat(len(query))).sigmoid()[:, None]
        return F.embedding_bag(self._rows, values.flatten(0, 1), mode="sum", per_sample_weights=weights).view_as(query)
