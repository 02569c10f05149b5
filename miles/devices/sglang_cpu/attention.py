"""SGLang's torch_native attention without its wasted work.

The stock backend makes one SDPA call per request and layer, and after a prefix-cache hit it still computes attention
for every cached position.
"""

from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from torch import Tensor

from miles.devices.sglang_cpu.decode import DecodeAttention


def _gather(cache: Tensor, slots: Tensor) -> Tensor:
    return cache.index_select(0, slots).transpose(0, 1)[None]


def _is_plain(query: Tensor, k_cache: Tensor, encoder_lens: Any, options: dict[str, Any]) -> bool:
    return encoder_lens is None and not options["sliding_window_size"] and k_cache.dtype == query.dtype


class BatchedBackend(TorchNativeAttnBackend):
    """An attention backend that decodes all requests at once, and skips what the prefix cache holds."""

    _decode: DecodeAttention | None = None

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        self._decode = None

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
        if not (_is_plain(query, k_cache, encoder_lens, options) and query.dtype == torch.float32):
            common = (query, output, k_cache, v_cache, req_to_token, rows, lengths)
            return super()._run_sdpa_forward_decode(*common, encoder_lens, **options)
        if self._decode is None:
            slots = req_to_token[rows, : int(lengths.max())]
            self._decode = DecodeAttention(slots, lengths, query.shape[1], k_cache)
        return output.copy_(self._decode(query, k_cache, v_cache, options["scaling"]))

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
        if len(query) == len(rows) and query.dtype == torch.float32:  # One new token each.
            return self._run_sdpa_forward_decode(*common, **options)
        sizes = new.tolist()
        pieces = zip(query.split(sizes), output.split(sizes), rows.tolist(), lengths.tolist(), strict=True)
        for q, out, row, total in pieces:
            slots = req_to_token[row, :total]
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
