"""The kinds of mixer and feed-forward that layers are made of: their tensors, their costs, and how they divide.

FLOPs are those of a forward pass's matrix products. Tensor names are relative to their layer.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from miles.models.rope import Rope


class Weight(NamedTuple):
    """A tensor of a Hugging Face checkpoint, with the parameters of Megatron and of SGLang that hold it.

    Weights that name one Megatron parameter are stacked in it, in their order.
    """

    hf: str
    megatron: str
    sglang: str
    shape: tuple[int, ...]
    split: int | None = None  # The dimension that tensor parallelism divides.
    most_parts: int | None = None  # An engine with more ranks than this gives each part to several.
    expert: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def engine_copies(self, tp: int) -> int:
        """How many of an engine's ranks hold each element."""
        return tp if self.split is None else max(1, tp // (self.most_parts or tp))


def norm_weight(hf: str, megatron: str, size: int) -> Weight:
    return Weight(f"{hf}.weight", f"{megatron}.weight", f"{hf}.weight", (size,))


@dataclass(frozen=True)
class Attention:
    """A mixer: causal attention over the whole context, with grouped queries and RoPE."""

    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    qkv_bias: bool = False
    qk_norm: bool = False
    name: str = "self_attn"

    @property
    def query_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def flops_per_token(self) -> int:
        return 4 * self.hidden_size * (self.query_size + self.kv_size)

    @property
    def flops_per_key(self) -> int:
        """What each key that a token attends to adds."""
        return 4 * self.query_size

    def cache_per_token(self, tp: int) -> int:
        """The numbers that each of an engine's `tp` ranks keeps."""
        return 2 * max(1, self.kv_heads // tp) * self.head_dim

    def split_sizes(self) -> list[tuple[int, str]]:
        """What the trainer's tensor parallelism has to divide."""
        return [(self.heads, "attention heads"), (self.kv_heads, "key-value heads")]

    def engine_can_split(self, tp: int) -> bool:
        """SGLang copies key-value heads when there are fewer than ranks."""
        return self.heads % tp == 0 and (self.kv_heads % tp == 0 or tp % self.kv_heads == 0)

    def weights(self) -> Iterator[Weight]:
        name = self.name
        for kind, columns in [("weight", (self.hidden_size,)), *[("bias", ())] * self.qkv_bias]:
            fused = f"self_attention.linear_qkv.{kind}", f"{name}.qkv_proj.{kind}"
            for letter, heads in ("q", self.heads), ("k", self.kv_heads), ("v", self.kv_heads):
                shape = heads * self.head_dim, *columns
                yield Weight(f"{name}.{letter}_proj.{kind}", *fused, shape, split=0, most_parts=heads)
        output = f"{name}.o_proj.weight"
        yield Weight(output, "self_attention.linear_proj.weight", output, (self.hidden_size, self.query_size), split=1)
        if self.qk_norm:
            yield norm_weight(f"{name}.q_norm", "self_attention.q_layernorm", self.head_dim)
            yield norm_weight(f"{name}.k_norm", "self_attention.k_layernorm", self.head_dim)


@dataclass(frozen=True)
class _SwiGLU:
    """What the feed-forwards share: a gate, an up and a down projection, whose units tensor parallelism divides."""

    hidden_size: int
    units: int

    def split_sizes(self) -> list[tuple[int, str]]:
        return [(self.units, "MLP units")]

    def engine_can_split(self, tp: int) -> bool:
        return self.units % tp == 0


@dataclass(frozen=True)
class Dense(_SwiGLU):
    """A feed-forward that every token goes through."""

    name: str = "mlp"

    @property
    def flops_per_token(self) -> int:
        return 6 * self.hidden_size * self.units

    def weights(self, ep: int, ep_rank: int) -> Iterator[Weight]:
        fused, down = f"{self.name}.gate_up_proj.weight", f"{self.name}.down_proj.weight"
        for hf in f"{self.name}.gate_proj.weight", f"{self.name}.up_proj.weight":
            yield Weight(hf, "mlp.linear_fc1.weight", fused, (self.units, self.hidden_size), split=0)
        yield Weight(down, "mlp.linear_fc2.weight", down, (self.hidden_size, self.units), split=1)


@dataclass(frozen=True)
class Experts(_SwiGLU):
    """A feed-forward in which a softmax router sends each token to `per_token` of `count` experts, of `units` each."""

    count: int
    per_token: int
    normalize: bool  # Whether the chosen experts' shares add up to 1.
    name: str = "mlp"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")

    @property
    def flops_per_token(self) -> int:
        return 2 * self.hidden_size * (self.count + 3 * self.units * self.per_token)

    def own(self, ep: int, ep_rank: int) -> range:
        """The experts of one of `ep` expert-parallel ranks."""
        each = self.count // ep
        return range(each * ep_rank, each * (ep_rank + 1))

    def weights(self, ep: int, ep_rank: int) -> Iterator[Weight]:
        """Megatron and SGLang both stack a rank's experts in two parameters."""
        router, experts, (gate, up, down) = f"{self.name}.gate.weight", f"{self.name}.experts", self.projections
        yield Weight(router, "mlp.router", router, (self.count, self.hidden_size))
        first = "mlp.gate_and_up", f"{experts}.w13_weight", (self.units, self.hidden_size)
        second = "mlp.down", f"{experts}.w2_weight", (self.hidden_size, self.units)
        for expert in self.own(ep, ep_rank):
            yield Weight(f"{experts}.{expert}.{gate}.weight", *first, split=0, expert=True)
            yield Weight(f"{experts}.{expert}.{up}.weight", *first, split=0, expert=True)
            yield Weight(f"{experts}.{expert}.{down}.weight", *second, split=1, expert=True)


Mixer = Attention
FeedForward = Dense | Experts


@dataclass(frozen=True)
class Layer:
    """A mixer and then a feed-forward, each behind an RMS norm and added to the residual stream."""

    mixer: Mixer
    feed_forward: FeedForward

    def weights(self, ep: int = 1, ep_rank: int = 0) -> tuple[Weight, ...]:
        """Those that one of `ep` expert-parallel ranks holds."""
        return _layer_weights(self, ep, ep_rank)


@functools.cache  # A model has many layers and few kinds of them.
def _layer_weights(layer: Layer, ep: int, ep_rank: int) -> tuple[Weight, ...]:
    return (
        norm_weight("input_layernorm", "input_layernorm", layer.mixer.hidden_size),
        *layer.mixer.weights(),
        norm_weight("post_attention_layernorm", "pre_mlp_layernorm", layer.mixer.hidden_size),
        *layer.feed_forward.weights(ep, ep_rank),
    )
