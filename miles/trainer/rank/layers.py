"""Megatron's layer, attention and norm, with forward passes that read a trie through the device's kernels."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor

from miles.trainer.rank import operators
from miles.trainer.rank.inputs import Inputs


@dataclass(frozen=True)
class Packed:
    """Rides as Megatron's `packed_seq_params`: of what reaches a layer, recomputation takes only that as it is."""

    inputs: Inputs


class Layer(TransformerLayer):
    """Hidden states are [tokens, 1, hidden_size], with the tokens divided among the tensor-parallel ranks."""

    def forward(self, hidden_states: Tensor, packed_seq_params: Packed, **_: Any) -> tuple[Tensor, None]:
        inputs = packed_seq_params.inputs
        normed, residual = self.input_layernorm.with_residual(hidden_states, None)
        normed, residual = self.pre_mlp_layernorm.with_residual(self.self_attention(normed, inputs), residual)
        return residual + self.mlp(normed, inputs), None


class RMSNorm(torch.nn.Module):
    """Megatron's own wrapper of torch's norm refuses sequence parallelism, which needs only a tag on the weight."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self._kernels, self._eps = config.kernels, eps
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, x: Tensor) -> Tensor:
        return self.with_residual(x, None)[0]

    def with_residual(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """The norm of their sum, and the sum."""
        return operators.Norm.apply(self._kernels, x, residual, self.weight, self._eps)


class Attention(SelfAttention):
    """Stacks Q, K and V where Megatron interleaves them, so that each Hugging Face tensor is one block of rows."""

    def forward(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        config, context_group = self.config, self.pg_collection.cp
        projected = self.linear_qkv(hidden)[0].view(len(inputs.tokens), -1, config.kv_channels)
        norms = (getattr(norm, "weight", None) for norm in (self.q_layernorm, self.k_layernorm))
        kv_heads, eps = self.num_query_groups_per_partition, config.layernorm_epsilon
        query, key, value = operators.SplitAndRotate.apply(
            config.kernels, projected, kv_heads, eps, inputs.cos, inputs.sin, *norms
        )
        if context_group.size() > 1:
            both = torch.stack([key, value], 1)
            both = tensor_parallel.gather_from_sequence_parallel_region(both, group=context_group)
            key, value = both.index_select(0, inputs.trie_order).unbind(1)
        return self.linear_proj(inputs.attend(query, key, value).flatten(1).unsqueeze(1))[0]


class DenseMLP(MLP):
    """The feed-forward part of a layer that has no experts."""

    def __init__(self, config: Any) -> None:
        linears = MLPSubmodules(
            linear_fc1=tensor_parallel.ColumnParallelLinear, linear_fc2=tensor_parallel.RowParallelLinear
        )
        group = parallel_state.get_tensor_model_parallel_group()
        super().__init__(config, linears, ffn_hidden_size=config.ffn_hidden_size, tp_group=group)

    def forward(self, hidden: Tensor, _: Inputs) -> Tensor:
        return self.linear_fc2(operators.SwiGLU.apply(self.config.kernels, self.linear_fc1(hidden)[0]))[0]
