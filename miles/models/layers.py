"""A layer: a mixer, a feed-forward, and the norms around them."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from miles.models.feed_forwards import FeedForward
from miles.models.mixers import Mixer
from miles.models.weights import Weight, norm_weight


class Norms(NamedTuple):
    """The names of a layer's RMS norms, where it has them. One after a part acts before the sum with the residual."""

    before_mixer: str | None = "input_layernorm"
    after_mixer: str | None = None
    before_feed_forward: str | None = "post_attention_layernorm"
    after_feed_forward: str | None = None


LLAMA_NORMS = Norms()
_IN_MEGATRON = "input_layernorm", "post_self_attn_layernorm", "pre_mlp_layernorm", "post_mlp_layernorm"


@dataclass(frozen=True)
class Layer:
    """A mixer and then a feed-forward, each added to the residual stream."""

    mixer: Mixer
    feed_forward: FeedForward
    norms: Norms = LLAMA_NORMS

    def weights(self, ep: int = 1, ep_rank: int = 0) -> tuple[Weight, ...]:
        """Those that one of `ep` expert-parallel ranks holds."""
        return _layer_weights(self, ep, ep_rank)


@functools.cache  # A model has many layers and few kinds of them.
def _layer_weights(layer: Layer, ep: int, ep_rank: int) -> tuple[Weight, ...]:
    def norms(*places: int) -> Iterator[Weight]:
        return (norm_weight(name, _IN_MEGATRON[i], layer.mixer.hidden_size) for i in places if (name := layer.norms[i]))

    return *norms(0), *layer.mixer.weights(), *norms(1, 2), *layer.feed_forward.weights(ep, ep_rank), *norms(3)
