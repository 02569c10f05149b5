"""SGLang's torch_native attention without its wasted work.

The stock backend makes one SDPA call per request and layer, and after a prefix-cache hit it still computes attention
for every cached position.
"""

from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from torch import Tensor

# One pass over all distinct cache slots wins once the average slot is read by this many requests.
_SHARING = 4


def _plan_decode(req_to_token: Tensor, rows: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Cache slots [batch, keys] and a mask, or slots [1, keys] when the requests share most of them."""
    width = int(lengths.max())
    valid = torch.arange(width) < lengths[:, None]
    slots = req_to_token[rows, :width]
    slots = torch.where(valid, slots, slots[:, :1])  # Padding: a stale slot could hold NaN.
    unique, columns = slots.unique(return_inverse=True)
    if _SHARING * len(unique) > slots.numel():
        return slots, valid[:, None, None, :]
    return unique[None], torch.zeros(len(rows), len(unique), dtype=torch.bool).scatter_(1, columns, True)


def _gather(cache: Tensor, slots: Tensor) -> Tensor:
    return cache.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)


def _is_plain(query: Tensor, k_cache: Tensor, encoder_lens: Any, options: dict[str, Any]) -> bool:
    return encoder_lens is None and not options["sliding_window_size"] and k_cache.dtype == query.dtype


class BatchedBackend(TorchNativeAttnBackend):
    _plan: tuple[Tensor, Tensor] | None = None

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        self._plan = None

    def _run_sdpa_forward_decode(
        self,
        query: Tensor,
        output: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        req_to_token: Tensor,
        rows: Tensor,
        lengths: Tensor,
        encoder_lens: Any = None,
        **options: Any,
    ) -> Tensor:
        if not _is_plain(query, k_cache, encoder_lens, options):
            common = (query, output, k_cache, v_cache, req_to_token, rows, lengths)
            return super()._run_sdpa_forward_decode(*common, encoder_lens, **options)
        if self._plan is None:  # The same for every layer of this step.
            self._plan = _plan_decode(req_to_token, rows, lengths)
        slots, mask = self._plan
        keys, values, scale = _gather(k_cache, slots), _gather(v_cache, slots), options["scaling"]
        if mask.dim() == 2:
            queries = query.transpose(0, 1)[None]
            out = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)
            return output.copy_(out[0].transpose(0, 1))
        # The query heads that share a KV head take the place of the query length.
        grouped = query.unflatten(1, (k_cache.shape[1], -1))
        return output.copy_(F.scaled_dot_product_attention(grouped, keys, values, mask, scale=scale).flatten(1, 2))

    def _run_sdpa_forward_extend(
        self,
        query: Tensor,
        output: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        req_to_token: Tensor,
        rows: Tensor,
        lengths: Tensor,
        cached: Tensor,
        new: Tensor,
        encoder_lens: Any = None,
        **options: Any,
    ) -> Tensor:
        common = (query, output, k_cache, v_cache, req_to_token, rows, lengths)
        if not (_is_plain(query, k_cache, encoder_lens, options) and options["causal"]):
            return super()._run_sdpa_forward_extend(*common, cached, new, encoder_lens, **options)
        if len(query) == len(rows):  # One new token each.
            return self._run_sdpa_forward_decode(*common, **options)
        sizes = new.tolist()
        pieces = zip(query.split(sizes), output.split(sizes), rows.tolist(), lengths.tolist(), strict=True)
        for q, out, row, total in pieces:
            slots = req_to_token[row, :total][None]
            mask = torch.ones(len(q), total, dtype=torch.bool).tril(total - len(q)) if total > len(q) else None
            result = F.scaled_dot_product_attention(
                q.transpose(0, 1)[None],
                _gather(k_cache, slots),
                _gather(v_cache, slots),
                mask,
                is_causal=mask is None,
                scale=options["scaling"],
                enable_gqa=True,
            )
            out.copy_(result[0].transpose(0, 1))
        return output
