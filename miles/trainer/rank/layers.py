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
    """

    def __init__(self, config: Any, spec: Layer, index: int, **_: Any) -> None:
        super().__init__()
        assert not (spec.norms.after_feed_forward and isinstance(spec.feed_forward, Experts)), (
            "recomputation skips them"
        )
        self._index = index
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
        hidden = residual + self.post_mlp_layernorm(self.mlp(normed, inputs))
        return additions.after(self._index, hidden) if additions else hidden, None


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
