"""A model as a tuple of layers, and what is true of the whole."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from miles.models.layers import Experts, FeedForward, Layer, Mixer, Weight, norm_weight

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
MEGATRON_HEAD = "output_layer.weight"


@dataclass(frozen=True)
class ModelSpec:
    """A model without its numbers: an embedding, a tuple of layers, a norm and an LM head."""

    folder: Path
    family: str
    vocab_size: int
    hidden_size: int
    layers: tuple[Layer, ...]
    norm_eps: float
    context_length: int
    tied_embeddings: bool
    eos_token_ids: tuple[int, ...]

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @functools.cached_property
    def layer_counts(self) -> Counter[Layer]:
        """Each distinct layer, and how often it occurs. A plan sums over layers thousands of times."""
        return Counter(self.layers)

    @functools.cached_property
    def parts(self) -> tuple[Mixer | FeedForward, ...]:
        """The mixer and the feed-forward of each distinct layer."""
        return tuple(part for layer in self.layer_counts for part in (layer.mixer, layer.feed_forward))

    @functools.cached_property
    def experts(self) -> tuple[Experts, ...]:
        """Those of `parts` that have experts."""
        return tuple(part for part in self.parts if isinstance(part, Experts))

    @property
    def experts_per_token(self) -> int:
        """The most that any layer chooses."""
        return max((each.per_token for each in self.experts), default=0)

    @functools.cached_property
    def num_parameters(self) -> int:
        everything = range(self.num_layers)
        ends = sum(weight.size for weight in (*self.first_weights(everything), *self.last_weights(everything)))
        return ends + sum(n * weight.size for layer, n in self.layer_counts.items() for weight in layer.weights())

    @functools.cached_property
    def flops_per_token(self) -> int:
        """Of a forward pass's matrix products, the LM head's included."""
        layers = sum(layer.mixer.flops_per_token + layer.feed_forward.flops_per_token for layer in self.layers)
        return layers + 2 * self.hidden_size * self.vocab_size

    @functools.cached_property
    def flops_per_key(self) -> int:
        """What a forward pass adds to that for each key that the token attends to."""
        return sum(layer.mixer.flops_per_key for layer in self.layers)

    def cache_per_token(self, tp: int) -> int:
        """The numbers that each of an engine's `tp` ranks keeps."""
        return sum(n * layer.mixer.cache_per_token(tp) for layer, n in self.layer_counts.items())

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of every tensor in a Hugging Face checkpoint, in a fixed order."""
        return {weight.hf: weight.shape for weight in self.weights(range(self.num_layers))}

    def weights(self, stage: range, ep: int = 1, ep_rank: int = 0) -> Iterator[Weight]:
        """What a rank with the layers in `stage` holds. Megatron's names count layers from the stage's first."""
        yield from self.first_weights(stage)
        for local, index in enumerate(stage):
            outside, inside = f"model.layers.{index}.", f"decoder.layers.{local}."
            for hf, megatron, sglang, *rest in self.layers[index].weights(ep, ep_rank):
                yield Weight._make((outside + hf, inside + megatron, outside + sglang, *rest))
        yield from self.last_weights(stage)

    def first_weights(self, stage: range) -> Iterator[Weight]:
        """What a stage holds before its layers."""
        if stage.start == 0:
            yield self._vocabulary_weight(EMBEDDING, "embedding.word_embeddings.weight")

    def last_weights(self, stage: range) -> Iterator[Weight]:
        """What it holds after them. With tied embeddings, the last stage of a pipeline has its own copy of them."""
        if stage.stop == self.num_layers:
            yield norm_weight("model.norm", "decoder.final_layernorm", self.hidden_size)
            if not self.tied_embeddings or stage.start > 0:
                yield self._vocabulary_weight(EMBEDDING if self.tied_embeddings else HEAD, MEGATRON_HEAD)

    def _vocabulary_weight(self, hf: str, megatron: str) -> Weight:
        return Weight(hf, megatron, hf, (self.vocab_size, self.hidden_size), split=0)
