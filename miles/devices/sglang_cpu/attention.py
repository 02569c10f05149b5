"""SGLang's torch_native attention without its wasted work, and with sinks and latent caches.

The stock backend makes one SDPA call per request and layer, and after a prefix-cache hit it still computes attention
for every cached position.
"""

from typing import Any

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from torch import Tensor

from miles.devices.sglang_cpu import ATTENTION_BACKEND
from miles.devices.sglang_cpu.decode import DecodeAttention
from miles.devices.sglang_cpu.prefill import attend


def always_absorb() -> None:
    """Latent attention would expand its keys and values in a prefill, but the backend reads them from the cache."""
    from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry, AttnForwardMethod

    AttentionBackendRegistry.register(ATTENTION_BACKEND, lambda *_: AttnForwardMethod.MLA)


class BatchedBackend(TorchNativeAttnBackend):
    """An attention backend that decodes all requests at once, and skips what the prefix cache holds."""

    _decodes: dict[int | None, DecodeAttention]  # This step's, by window.

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        self._decodes = {}

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
    ) -> Tensor:
        pool, batch = self.token_to_kv_pool, forward_batch
        if save_kv_cache:
            pool.set_kv_buffer(layer, KVWriteLoc(batch.out_cache_loc, self.swa_out_cache_loc), k, v)
        query, keys = q.reshape(len(q), layer.tp_q_head_num, -1), pool.get_key_buffer(layer.layer_id)
        # A latent value is the start of its key, so the result is cut instead of the cache.
        values = keys if layer.v_head_dim < layer.qk_head_dim else pool.get_value_buffer(layer.layer_id)
        window = layer.sliding_window_size + 1 if layer.sliding_window_size > 0 else None
        if len(query) == batch.batch_size and query.dtype == keys.dtype == torch.float32:  # One new token each.
            result = self._decoder(batch, query.shape[1], window)(query, keys, values, layer.scaling, sinks)
        else:
            sizes = [1] * len(query) if batch.forward_mode.is_decode() else batch.extend_seq_lens.tolist()
            requests = zip(query.split(sizes), self._slots(batch), batch.seq_lens.tolist(), strict=True)
            result = torch.cat(
                [attend(own, keys, values, slots[:n], layer.scaling, window, sinks) for own, slots, n in requests]
            )
        return result[..., : layer.v_head_dim].flatten(1)

    forward_decode = forward_extend

    def _slots(self, batch: Any) -> Tensor:
        return self.req_to_token_pool.req_to_token[batch.req_pool_indices, : int(batch.seq_lens.max())]

    def _decoder(self, batch: Any, heads: int, window: int | None) -> DecodeAttention:
        if window not in self._decodes:
            self._decodes[window] = DecodeAttention(self._slots(batch), batch.seq_lens, heads, window)
        return self._decodes[window]
