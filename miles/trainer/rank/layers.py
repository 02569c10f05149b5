"""A module for each kind in `miles.models.layers`. They read a trie through the device's kernels.

Attributes have Megatron's names, which `Weight.megatron` uses. Their order is that of the gradients in their buffer,
and so of the sum in the gradient's norm.
"""

from dataclasses import dataclass
from typing import Any, assert_never

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor

from miles.models.layers import Attention, Dense, Experts, FeedForward, Layer, Mixer
from miles.trainer.rank import operators
from miles.trainer.rank.experts import ExpertMLP
from miles.trainer.rank.inputs import Inputs


@dataclass(frozen=True)
class Packed:
    """A micro-batch's inputs as Megatron's `packed_seq_params`: recomputation passes only that to a layer as it is."""

    inputs: Inputs


class DecoderLayer(torch.nn.Module):
    """The layer with this `index` in the whole model.

    Hidden states are [tokens, 1, hidden_size], with the tokens divided among the tensor-parallel ranks.
    """

    def __init__(self, config: Any, spec: Layer, index: int, **_: Any) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
        self.self_attention = _build(config, spec.mixer, index)
        self.pre_mlp_layernorm = RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
        self.mlp = _build(config, spec.feed_forward, index)

    def forward(self, hidden_states: Tensor, packed_seq_params: Packed, **_: Any) -> tuple[Tensor, None]:
        inputs = packed_seq_params.inputs
        normed, residual = self.input_layernorm.with_residual(hidden_states, None)
        normed, residual = self.pre_mlp_layernorm.with_residual(self.self_attention(normed, inputs), residual)
        return residual + self.mlp(normed, inputs), None


def _build(config: Any, spec: Mixer | FeedForward, index: int) -> torch.nn.Module:
    match spec:
        case Attention():
            return SelfAttention(config, spec)
        case Dense():
            return DenseMLP(config, spec)
        case Experts():
            return ExpertMLP(config, spec, index)
    assert_never(spec)


class RMSNorm(torch.nn.Module):
    """An RMS norm. Megatron's own refuses sequence parallelism, which needs only a tag on the weight."""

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


class SelfAttention(torch.nn.Module):
    """Full attention. Q, K and V are stacked, not interleaved, so that each Hugging Face tensor is a block of rows."""

    def __init__(self, config: Any, spec: Attention) -> None:
        super().__init__()
        self._config, self._spec = config, spec
        self.linear_proj = _row_parallel(config, spec.query_size)
        self.linear_qkv = _column_parallel(config, spec.query_size + 2 * spec.kv_size, spec.qkv_bias)
        self.q_layernorm, self.k_layernorm = (
            RMSNorm(config, spec.head_dim, config.layernorm_epsilon) if spec.qk_norm else None for _ in range(2)
        )

    def forward(self, hidden: Tensor, inputs: Inputs) -> Tensor:
        config, spec, context_group = self._config, self._spec, parallel_state.get_context_parallel_group()
        projected = self.linear_qkv(hidden)[0].view(len(inputs.tokens), -1, spec.head_dim)
        norms = (norm and norm.weight for norm in (self.q_layernorm, self.k_layernorm))
        kv_heads, eps = spec.kv_heads // config.tensor_model_parallel_size, config.layernorm_epsilon
        query, key, value = operators.SplitAndRotate.apply(
            config.kernels, projected, kv_heads, eps, *inputs.rotations[spec.rope], *norms
        )
        if context_group.size() > 1:
            both = torch.stack([key, value], 1)
            both = tensor_parallel.gather_from_sequence_parallel_region(both, group=context_group)
            key, value = both.index_select(0, inputs.trie_order).unbind(1)
        return self.linear_proj(inputs.attend(query, key, value).flatten(1).unsqueeze(1))[0]


class DenseMLP(torch.nn.Module):
    """The feed-forward of a layer that has no experts. The gate and the up projection are stacked."""

    def __init__(self, config: Any, spec: Dense) -> None:
        super().__init__()
        self._kernels = config.kernels
        self.linear_fc1 = _column_parallel(config, 2 * spec.units)
        self.linear_fc2 = _row_parallel(config, spec.units)

    def forward(self, hidden: Tensor, _: Inputs) -> Tensor:
        return self.linear_fc2(operators.SwiGLU.apply(self._kernels, self.linear_fc1(hidden)[0]))[0]


def _column_parallel(config: Any, outputs: int, bias: bool = False) -> torch.nn.Module:
    """From the hidden state, to outputs that are divided among the tensor-parallel ranks."""
    return tensor_parallel.ColumnParallelLinear(config.hidden_size, outputs, bias=bias, **_common(config))


def _row_parallel(config: Any, inputs: int) -> torch.nn.Module:
    """From such inputs back to the hidden state."""
    return tensor_parallel.RowParallelLinear(
        inputs, config.hidden_size, bias=False, input_is_parallel=True, skip_bias_add=True, **_common(config)
    )


def _common(config: Any) -> dict[str, Any]:
    group = parallel_state.get_tensor_model_parallel_group()
    return {"config": config, "init_method": config.init_method, "tp_group": group}
