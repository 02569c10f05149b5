"""The modules of the two kinds of attention."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from miles.models.mixers import Attention, LatentAttention
from miles.trainer.rank import operators
from miles.trainer.rank.inputs import Inputs
from miles.trainer.rank.modules import RMSNorm, WholeLinear, column_parallel, divided_parameter, row_parallel


class SelfAttention(torch.nn.Module):
    """Q, K and V are stacked, not interleaved, so that each Hugging Face tensor is a block of rows."""

    def __init__(self, config: Any, spec: Attention) -> None:
        super().__init__()
        self._config, self._spec = config, spec
        self._kv_heads = spec.kv_heads // config.tensor_model_parallel_size
        self.linear_proj = row_parallel(config, spec.query_size, spec.output_bias)
        projected = spec.query_size * (1 + spec.gated) + 2 * spec.kv_size
        self.linear_qkv = column_parallel(config, spec.hidden_size, projected, spec.qkv_bias)
        self.q_layernorm, self.k_layernorm = (self._norm(size) for size in (spec.query_size, spec.kv_size))
        self.sinks = divided_parameter(config, spec.heads) if spec.sinks else None

    def forward(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        config, spec, gate = self._config, self._spec, None
        projected = self.linear_qkv(hidden)[0].view(len(inputs.tokens), -1, spec.head_dim)
        if spec.rope and spec.rope.dim == spec.head_dim and spec.qk_norm != "all heads" and not spec.gated:
            norms = (norm.weight if spec.qk_norm else None for norm in (self.q_layernorm, self.k_layernorm))
            settings = self._kv_heads, config.layernorm_epsilon, config.norms_add_one, *inputs.rotations[spec.rope]
            query, key, value = operators.SplitAndRotate.apply(config.kernels, projected, *settings, *norms)
        else:
            query, key, value = projected.split([projected.shape[1] - 2 * self._kv_heads, *[self._kv_heads] * 2], 1)
            if spec.gated:
                query, gate = query.unflatten(1, (-1, 2)).unbind(2)
            query, key = self._rotated(self.q_layernorm(query), inputs), self._rotated(self.k_layernorm(key), inputs)
        sinks = [] if self.sinks is None else [self.sinks.float()]
        result = inputs.attend[spec.window](spec.scale, query, *_of_all_nodes(key, value, inputs), *sinks)
        return self.linear_proj((result if gate is None else result * gate.sigmoid()).flatten(1).unsqueeze(1))[0]

    def _norm(self, size: int) -> torch.nn.Module:
        if self._spec.qk_norm == "all heads":
            return _NormOfAllHeads(self._config, size)
        return RMSNorm(self._config, self._spec.head_dim) if self._spec.qk_norm else torch.nn.Identity()

    def _rotated(self, x: Tensor, inputs: Inputs) -> Tensor:
        if not (rope := self._spec.rope):
            return x
        turning, rest = x.split([rope.dim, x.shape[2] - rope.dim], 2)
        return torch.cat([operators.Rotate.apply(self._config.kernels, turning, *inputs.rotations[rope]), rest], 2)


class _NormOfAllHeads(torch.nn.Module):
    """An RMS norm of [tokens, heads, head_dim], over the heads of all tensor-parallel ranks."""

    def __init__(self, config: Any, size: int) -> None:
        super().__init__()
        self._size, self._eps, self.weight = size, config.layernorm_epsilon, divided_parameter(config, size)

    def forward(self, x: Tensor) -> Tensor:
        squares = x.float().square().sum((1, 2), keepdim=True)
        squares = tensor_parallel.reduce_from_tensor_model_parallel_region(squares)
        squares = tensor_parallel.copy_to_tensor_model_parallel_region(squares)  # Its gradient is summed too.
        return (x * (squares / self._size + self._eps).rsqrt() * self.weight.view(x.shape[1:])).to(x.dtype)


class LatentSelfAttention(torch.nn.Module):
    """Each tensor-parallel rank narrows its own tokens with all of `down`, and widens all tokens for its own heads."""

    def __init__(self, config: Any, spec: LatentAttention) -> None:
        super().__init__()
        self._kernels, self._spec = config.kernels, spec
        self._narrow_sizes = [spec.query_rank or 0, spec.latent_rank, spec.rope.dim]
        self.down = WholeLinear(config, spec.hidden_size, sum(self._narrow_sizes))
        self.q_layernorm = RMSNorm(config, spec.query_rank) if spec.query_rank else None
        self.kv_layernorm = RMSNorm(config, spec.latent_rank)
        self.linear_q = column_parallel(config, spec.query_rank or spec.hidden_size, spec.heads * spec.key_dim)
        self.linear_kv = column_parallel(config, spec.latent_rank, spec.heads * (spec.plain_dim + spec.value_dim))
        self.linear_proj = row_parallel(config, spec.heads * spec.value_dim)

    def forward(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        spec, tokens = self._spec, len(inputs.tokens)
        query, latent, turning_key = self.down(hidden)[0].split(self._narrow_sizes, 2)
        query = self.linear_q(self.q_layernorm(query) if self.q_layernorm else hidden)[0].view(tokens, -1, spec.key_dim)
        query, turning_query = query.split([spec.plain_dim, spec.rope.dim], 2)
        wide = self.linear_kv(self.kv_layernorm(latent))[0].view(tokens, -1, spec.plain_dim + spec.value_dim)
        key, value = wide.split([spec.plain_dim, spec.value_dim], 2)
        turning_key = tensor_parallel.gather_from_sequence_parallel_region(turning_key.contiguous())
        query = torch.cat([query, self._rotated(turning_query, inputs)], 2)
        key = torch.cat([key, self._rotated(turning_key, inputs).expand(-1, key.shape[1], -1)], 2)
        query, key, value = (_widened(x, spec.head_dim) for x in (query, key, value))
        result = inputs.attend[None](spec.scale, query, *_of_all_nodes(key, value, inputs))
        return self.linear_proj(result[..., : spec.value_dim].reshape(tokens, 1, -1))[0]

    def _rotated(self, x: Tensor, inputs: Inputs) -> Tensor:
        """Adjacent pairs become halves. Queries and keys are reordered alike, so their products stay the same."""
        halves = x.unflatten(2, (-1, 2)).mT.flatten(2)
        return operators.Rotate.apply(self._kernels, halves, *inputs.rotations[self._spec.rope])


def _widened(x: Tensor, width: int) -> Tensor:
    return F.pad(x, (0, width - x.shape[2])) if x.shape[2] < width else x


def _of_all_nodes(key: Tensor, value: Tensor, inputs: Inputs) -> tuple[Tensor, ...]:
    """With those of the other context-parallel ranks, in the trie's order."""
    group = parallel_state.get_context_parallel_group()
    if group.size() == 1:
        return key, value.contiguous()  # A view would keep its whole projection alive.
    both = tensor_parallel.gather_from_sequence_parallel_region(torch.stack([key, value], 1), group=group)
    return both.index_select(0, inputs.trie_order).unbind(1)
