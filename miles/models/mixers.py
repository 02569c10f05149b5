"""The kinds of mixer, which carry information between tokens: their weights, their costs, and how they divide.

FLOPs are those of a forward pass's matrix products. Names are relative to their layer.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from miles.models.rope import Rope
from miles.models.weights import Weight, in_parts, norm_weight, plain


class _Mixer:
    """What is true of a mixer unless it says otherwise."""

    rope: Rope | None
    window: int | None

    def state_bytes(self, tp: int, width: int) -> int:
        """What each of an engine's `tp` ranks keeps for a sequence of any length. `width` is the model's type's."""
        return 0

    def context_split_sizes(self) -> list[tuple[int, str]]:
        """What the trainer's tensor and context parallelism have to divide together."""
        return []


@dataclass(frozen=True)
class Attention(_Mixer):
    """Causal attention with grouped queries."""

    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["each head", "all heads"] | None = None
    window: int | None = None  # The tokens that each one sees, itself included.
    scale: float | None = None  # Of the scores. By default it is head_dim ** -0.5.
    gated: bool = False  # Each head's query is followed by a gate for its result.
    sinks: bool = False  # Each head's softmax has one more logit, with no value.

    @property
    def query_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def flops_per_token(self) -> int:
        return 2 * self.hidden_size * ((2 + self.gated) * self.query_size + 2 * self.kv_size)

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
        """SGLang copies key-value heads when there are fewer than ranks, but cannot then normalize across them."""
        can_copy = tp % self.kv_heads == 0 and self.qk_norm != "all heads"
        return self.heads % tp == 0 and (self.kv_heads % tp == 0 or can_copy)

    def weights(self) -> Iterator[Weight]:
        hidden, own = self.hidden_size, "self_attention"
        for kind, columns in [("weight", (hidden,)), *[("bias", ())] * self.qkv_bias]:
            fused = f"{own}.linear_qkv.{kind}", f"self_attn.qkv_proj.{kind}"
            for letter, heads in ("q", self.heads * (1 + self.gated)), ("k", self.kv_heads), ("v", self.kv_heads):
                shape = heads * self.head_dim, *columns
                yield Weight(f"self_attn.{letter}_proj.{kind}", *fused, shape, split=0, most_parts=heads)
        yield plain("self_attn.o_proj.weight", f"{own}.linear_proj.weight", hidden, self.query_size, split=1)
        if self.output_bias:
            yield plain("self_attn.o_proj.bias", f"{own}.linear_proj.bias", hidden)
        for letter, size in [("q", self.query_size), ("k", self.kv_size)] * bool(self.qk_norm):
            norm = norm_weight(f"self_attn.{letter}_norm", f"{own}.{letter}_layernorm", self.head_dim)
            yield norm if self.qk_norm == "each head" else norm._replace(shape=(size,), split=0, most_parts=1)
        if self.sinks:
            yield plain("self_attn.sinks", f"{own}.sinks", self.heads, split=0)


@dataclass(frozen=True)
class LatentAttention(_Mixer):
    """Causal attention whose keys and values are made from one narrow vector for each token, which an engine caches.

    A query or key is `plain_dim` numbers, and then `rope.dim` that turn in adjacent pairs.
    All heads share that last part of the key.
    """

    hidden_size: int
    heads: int
    query_rank: int | None  # Without one, queries come straight from the hidden state.
    latent_rank: int
    plain_dim: int
    value_dim: int
    rope: Rope
    scale: float
    window = None
    sinks = False

    @property
    def key_dim(self) -> int:
        return self.plain_dim + self.rope.dim

    @property
    def kv_heads(self) -> int:
        return self.heads

    @property
    def head_dim(self) -> int:
        """Attention's kernels take keys and values of one width, so the trainer pads the narrower."""
        return max(self.key_dim, self.value_dim)

    @property
    def flops_per_token(self) -> int:
        return 2 * sum(weight.size for weight in self.weights() if len(weight.shape) == 2)

    @property
    def flops_per_key(self) -> int:
        return 2 * self.heads * (self.key_dim + self.value_dim)

    def cache_per_token(self, tp: int) -> int:
        return self.latent_rank + self.rope.dim

    def split_sizes(self) -> list[tuple[int, str]]:
        return [(self.heads, "attention heads")]

    def engine_can_split(self, tp: int) -> bool:
        return self.heads % tp == 0

    def weights(self) -> Iterator[Weight]:
        hidden, own, queries = self.hidden_size, "self_attention", self.heads * self.key_dim
        latent = plain("self_attn.kv_a_proj_with_mqa.weight", f"{own}.down.weight", self.cache_per_token(1), hidden)
        if rank := self.query_rank:
            fused = "self_attn.fused_qkv_a_proj_with_mqa.weight"
            yield Weight("self_attn.q_a_proj.weight", f"{own}.down.weight", fused, (rank, hidden), with_next=True)
            yield latent._replace(sglang=fused)
            yield norm_weight("self_attn.q_a_layernorm", f"{own}.q_layernorm", rank)
            yield plain("self_attn.q_b_proj.weight", f"{own}.linear_q.weight", queries, rank, split=0)
        else:
            yield latent
            yield plain("self_attn.q_proj.weight", f"{own}.linear_q.weight", queries, hidden, split=0)
        yield norm_weight("self_attn.kv_a_layernorm", f"{own}.kv_layernorm", self.latent_rank)
        expanded, values = self.heads * (self.plain_dim + self.value_dim), self.heads * self.value_dim
        up = plain("self_attn.kv_b_proj.weight", f"{own}.linear_kv.weight", expanded, self.latent_rank, split=0)
        yield up._replace(has_derived=True)
        yield plain("self_attn.o_proj.weight", f"{own}.linear_proj.weight", hidden, values, split=1)


@dataclass(frozen=True)
class DeltaNet(_Mixer):
    """A gated delta net: a short convolution, then a recurrence with a [key_dim, value_dim] state in each value head.

    Its input becomes queries, keys and values, the result's gate `z`, and each value head's strength `b` and step `a`.
    """

    hidden_size: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # Of the convolution.
    interleaved: bool  # The projections go key head by key head, and not part by part.
    rope = None
    window = None
    flops_per_key = 0

    @property
    def key_size(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_size(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Those of the convolution."""
        return 2 * self.key_size + self.value_size

    @property
    def projected_size(self) -> int:
        return self.channels + self.value_size + 2 * self.value_heads

    @property
    def flops_per_token(self) -> int:
        return 2 * self.hidden_size * (self.projected_size + self.value_size) + 6 * self.key_dim * self.value_size

    def cache_per_token(self, tp: int) -> int:
        return 0

    def state_bytes(self, tp: int, width: int) -> int:
        return (4 * self.key_dim * self.value_size + width * (self.taps - 1) * self.channels) // tp

    def split_sizes(self) -> list[tuple[int, str]]:
        return [(self.key_heads, "key heads in each delta net")]

    def context_split_sizes(self) -> list[tuple[int, str]]:
        return self.split_sizes()

    def engine_can_split(self, tp: int) -> bool:
        return self.key_heads % tp == 0

    def weights(self) -> Iterator[Weight]:
        hidden, own, heads = self.hidden_size, "self_attention", self.value_heads
        parts = {"q": self.key_size, "k": self.key_size, "v": self.value_size}

        def projection(name: str, fused: str, rows: int) -> Weight:
            hf, sglang = (f"linear_attn.in_proj_{each}.weight" for each in (name, fused))
            return Weight(hf, f"{own}.linear_in.weight", sglang, (rows, hidden), split=0)

        if self.interleaved:
            yield projection("qkvz", "qkvz", self.channels + self.value_size)
            yield projection("ba", "ba", 2 * heads)
        else:
            yield from in_parts(projection("qkv", "qkvz", self.channels), parts)
            yield projection("z", "qkvz", self.value_size)
            yield projection("b", "ba", heads)
            yield projection("a", "ba", heads)
        taps = plain("linear_attn.conv1d.weight", f"{own}.taps", self.channels, self.taps, split=0)
        yield from in_parts(taps, parts, (self.channels, 1, self.taps))
        yield plain("linear_attn.A_log", f"{own}.log_decay", heads, split=0)._replace(float32=True)
        yield plain("linear_attn.dt_bias", f"{own}.step_bias", heads, split=0)
        yield norm_weight("linear_attn.norm", f"{own}.norm", self.value_dim)
        yield plain("linear_attn.out_proj.weight", f"{own}.linear_proj.weight", hidden, self.value_size, split=1)


Mixer = Attention | LatentAttention | DeltaNet
