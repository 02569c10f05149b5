"""Stand-ins for the Triton kernels that SGLang 0.5.23 calls in Qwen3.5 and Qwen3-Next on any device."""

from typing import Any

import torch
import torch.nn.functional as F
from sglang.srt.plugins.hook_registry import HookType, plugin_hook
from torch import Tensor

from miles.devices.sglang_cpu import delta_net

_BACKEND = "sglang.srt.layers.attention.linear.gdn_backend.GDNAttnBackend"
_ATTENTION, _ELEMENTWISE = "sglang.kernels.ops.attention", "sglang.kernels.ops.elementwise.elementwise"

Projections = tuple[Tensor, Tensor, Tensor, Tensor]  # The convolution's input, and then z, b and a.


@plugin_hook(f"{_BACKEND}.forward_extend", HookType.REPLACE)
@plugin_hook(f"{_BACKEND}.forward_decode", HookType.REPLACE)
def mix(backend: Any, layer: Any, forward_batch: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, **_: Any) -> Tensor:
    """A new request's slot comes zeroed. The pool's states are [value, key], the transpose of ours."""
    cache, step = backend.req_to_token_pool.mamba2_layer_cache(layer.layer_id), backend.forward_metadata
    [tails], slots, sizes = cache.conv, step.mamba_cache_indices.long(), step.query_start_loc.diff().tolist()
    x, tails[slots] = delta_net.convolve(mixed_qkv, layer.conv_weights, tails[slots], sizes)
    query, key, value = x.split([layer.q_dim, layer.k_dim, layer.v_dim], -1)
    query, key = (each.unflatten(1, (layer.num_k_heads, -1)) for each in (query, key))
    decay, strength = -layer.A_log.exp() * F.softplus(a.float() + layer.dt_bias), b.float().sigmoid()
    inputs = query, key, value.unflatten(1, (layer.num_v_heads, -1)), decay, strength
    result, states = delta_net.recur(*inputs, cache.temporal[slots].mT, sizes)
    cache.temporal[slots] = states.mT
    return result[None]


@plugin_hook(f"{_ATTENTION}.triton_gdn_fused_proj.fused_qkvzba_split_reshape_cat_contiguous", HookType.REPLACE)
def split_by_part(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, key_dim: int, value_dim: int
) -> Projections:
    qkv, z = qkvz.tensor_split([-value_heads * value_dim], 1)
    b, a = ba.chunk(2, 1)
    return qkv, z.unflatten(1, (value_heads, value_dim)), b, a


@plugin_hook(f"{_ATTENTION}.triton_gdn_fused_proj.fused_qkvzba_split_reshape_cat", HookType.REPLACE)
def split_by_head(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, key_dim: int, value_dim: int
) -> Projections:
    values = value_heads // key_heads * value_dim
    *qkv, z = (x.flatten(1) for x in qkvz.unflatten(1, (key_heads, -1)).split([key_dim, key_dim, values, values], 2))
    b, a = (x.flatten(1) for x in ba.unflatten(1, (key_heads, -1)).chunk(2, 2))
    return torch.cat(qkv, 1), z.unflatten(1, (value_heads, value_dim)), b, a


@plugin_hook(f"{_ATTENTION}.fla.layernorm_gated.RMSNorm.forward", HookType.REPLACE)
@plugin_hook(f"{_ATTENTION}.fla.fused_norm_gate.FusedRMSNormGated.forward", HookType.REPLACE)
def gated_norm(norm: Any, x: Tensor, gate: Tensor) -> Tensor:
    return (F.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps) * F.silu(gate.float())).to(x.dtype)


@plugin_hook(f"{_ELEMENTWISE}.fused_sigmoid_mul", HookType.REPLACE)
def gate_attention(result: Tensor, gate: Tensor, inplace: bool = False) -> Tensor:
    return result * gate.reshape(result.shape).sigmoid()


@plugin_hook(f"{_ELEMENTWISE}.fused_gate_sigmoid_mul_add", HookType.REPLACE)
def add_shared_expert(hidden: Tensor, gate: Tensor, shared: Tensor, routed: Tensor) -> None:
    routed.addcmul_((hidden @ gate[:, None]).sigmoid(), shared)
