"""A layer's module, with one for its mixer and one for its feed-forward. They read a trie.

Attributes have Megatron's names, which `Weight.megatron` uses. Their order is that of the gradients in their buffer,
and so of the sum in the gradient's norm.
"""

from dataclasses import dataclass
from typing import Any, assert_never

import torch
from torch import Tensor

from miles.models.feed_forwards import Dense, Experts, FeedForward
from miles.models.layers import Layer
from miles.models.mixers import Attention, DeltaNet, LatentAttention, Mixer
from miles.trainer.rank.delta_net import GatedDeltaNet
from miles.trainer.rank.experts import ExpertMLP
from miles.trainer.rank.images import Additions
from miles.trainer.rank.inputs import Inputs
from miles.trainer.rank.modules import DenseMLP, NoNorm, RMSNorm
from miles.trainer.rank.self_attention import LatentSelfAttention, SelfAttention


@dataclass(frozen=True)
class Packed:
    """A micro-batch's inputs as Megatron's `packed_seq_params`: recomputation passes only that to a layer as it is."""

    inputs: Inputs
    additions: Additions | None = None


class DecoderLayer(torch.nn.Module):
    """The layer with this `index` in the whole model.

    Hidden states are [tokens, 1, hidden_size], with the tokens divided among the tensor-parallel ranks.
    If it `gives_head_rows`, its result has only the tokens that the head scores.
    """

    def __init__(self, config: Any, spec: Layer, index: int, **_: Any) -> None:
        super().__init__()
        assert not (spec.norms.after_feed_forward and isinstance(spec.feed_forward, Experts)), (
            "recomputation skips them"
        )
        self._index = index
        # With several tensor-parallel ranks or with experts, ranks exchange rows and must each have as many.
        is_last, is_alone = index == config.num_layers - 1, config.tensor_model_parallel_size == 1
        self.gives_head_rows = is_last and is_alone and isinstance(spec.feed_forward, Dense)
        norms = [RMSNorm(config, config.hidden_size) if name else NoNorm() for name in spec.norms]
        self.input_layernorm = norms[0]
        self.self_attention = _build(config, spec.mixer, index)
        self.post_self_attn_layernorm, self.pre_mlp_layernorm = norms[1:3]
        self.mlp = _build(config, spec.feed_forward, index)
        self.post_mlp_layernorm = norms[3]

    def forward(self, hidden_states: Tensor, packed_seq_params: Packed, **_: Any) -> tuple[Tensor, None]:
        inputs, additions = packed_seq_params.inputs, packed_seq_params.additions
        normed, residual = self.input_layernorm.with_residual(hidden_states, None)
        mixed = self.post_self_attn_layernorm(self.self_attention(normed, inputs))
        normed, residual = self.pre_mlp_layernorm.with_residual(mixed, residual)
        residual = additions.after(self._index, residual) if additions else residual
        if self.gives_head_rows:  # Nothing reads the others.
            normed, residual = (x.index_select(0, inputs.head_rows) for x in (normed, residual))
        return residual + self.post_mlp_layernorm(self.mlp(normed, inputs)), None


def _build(config: Any, spec: Mixer | FeedForward, index: int) -> torch.nn.Module:
    match spec:
        case Attention():
            return SelfAttention(config, spec)
        case LatentAttention():
            return LatentSelfAttention(config, spec)
        case DeltaNet():
            return GatedDeltaNet(config, spec)
        case Dense():
            return DenseMLP(config, spec)
        case Experts():
            return ExpertMLP(config, spec, index)
    assert_never(spec)
