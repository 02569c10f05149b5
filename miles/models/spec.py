"""A model as a tuple of layers, and what is true of the whole."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from miles.models.adapter import Adapter, Factors, factor_weights, layer_factors
from miles.models.feed_forwards import Experts, FeedForward
from miles.models.layers import Layer
from miles.models.mixers import Mixer
from miles.models.quantization import Quantization
from miles.models.vision.tower import Tower
from miles.models.weights import HfTensor, Weight, hf_tensors, norm_weight, plain

MEGATRON_HEAD = "output_layer.weight"


@dataclass(frozen=True)
class Names:
    """How a family names its tensors."""

    body: str = "model."  # What comes before `layers`, `embed_tokens` and `norm`.
    head: str = "lm_head.weight"
    untrained: tuple[str, ...] = ()  # The starts of those outside the text model: a vision tower, MTP layers.
    saved_again: tuple[tuple[str, str], ...] = ()  # Starts that transformers may save, and what they stand for.
    in_memory: str = "model."  # What transformers calls the body once it is loaded.
    in_engine: tuple[tuple[str, str], ...] = ()  # Replacements that lead from Llama's names in SGLang to its own.
    engine_divides_embedding: bool = True

    @property
    def embedding(self) -> str:
        return f"{self.body}embed_tokens.weight"

    def published(self, stored: str) -> str:
        renamed = (new + stored.removeprefix(old) for old, new in self.saved_again if stored.startswith(old))
        return next(renamed, stored)

    def sglang(self, weight: Weight) -> Weight:
        name = weight.sglang
        for old, new in self.in_engine:
            name = name.replace(old, new)
        return weight._replace(sglang=name)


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
    names: Names
    quantization: Quantization | None  # Of the weights in `folder`.
    norms_add_one: bool  # They scale by one more than their weight.
    embedding_scale: float  # Of the first layer's input. A tied LM head is not scaled.
    adapter: Adapter | None = None  # With one, the model's own weights are frozen.
    tower: Tower | None = None  # Without one it is shown no images, whatever its folder holds.
    max_image_pixels: int = 0  # That `tower` was read with.

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def without_frozen_tower(self) -> "ModelSpec":
        """What checkpoints and exports see. They leave such a tower in the model's folder, or copy it from there."""
        return replace(self, tower=None) if self.tower and not self.tower.trained else self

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
    def largest_tensor(self) -> int:
        in_layers = (each.size for layer in self.layer_counts for each in hf_tensors(layer.weights()).values())
        return max(self.vocab_size * self.hidden_size, *in_layers)

    @functools.cached_property
    def largest_experts(self) -> int:
        """The most parameters that one layer's experts have."""
        return max(sum(weight.size for weight in layer.weights() if weight.expert) for layer in self.layer_counts)

    @functools.cached_property
    def flops_per_token(self) -> int:
        """Of a forward pass's matrix products, the LM head's included."""
        layers = sum(layer.mixer.flops_per_token + layer.feed_forward.flops_per_token for layer in self.layers)
        return layers + 2 * self.hidden_size * self.vocab_size

    @functools.cached_property
    def flops_per_key(self) -> int:
        """What a forward pass adds to that for each key that the token attends to."""
        return sum(layer.mixer.flops_per_key for layer in self.layers)

    def attention_flops(self, keys: float) -> float:
        """The same for a token that follows so many, of which a layer with a window sees only some."""
        mixers = ((layer.mixer, n) for layer, n in self.layer_counts.items())
        return sum(n * mixer.flops_per_key * min(keys, mixer.window or keys) for mixer, n in mixers)

    def cache_per_token(self, tp: int) -> int:
        """The numbers that each of an engine's `tp` ranks keeps."""
        return sum(n * layer.mixer.cache_per_token(tp) for layer, n in self.layer_counts.items())

    def state_bytes(self, tp: int, width: int) -> int:
        """What each of them keeps for a sequence of any length: the recurrent layers' states."""
        return sum(n * layer.mixer.state_bytes(tp, width) for layer, n in self.layer_counts.items())

    def tensors(self) -> dict[str, HfTensor]:
        """Every tensor that the trainer holds, as the family publishes it, in a fixed order."""
        return hf_tensors(self.all_weights())

    def all_weights(self) -> Iterator[Weight]:
        return self.weights(range(self.num_layers))

    def weights(self, stage: range, ep: int = 1, ep_rank: int = 0) -> Iterator[Weight]:
        """What a rank with the layers in `stage` holds. Megatron's names count layers from the stage's first."""
        yield from self.first_weights(stage)
        for local, index in enumerate(stage):
            yield from (self._in_layer(each, index, local) for each in self.layers[index].weights(ep, ep_rank))
        yield from self.last_weights(stage)

    def factors(self, stage: range, ep: int = 1, ep_rank: int = 0) -> tuple[Factors, ...]:
        """The adapter's, on such a rank."""
        if not self.adapter:
            return ()
        rank, modules = self.adapter.rank, self.adapter.modules
        return tuple(
            Factors(each.module, *(self._in_layer(weight, index, local) for weight in (each.base, each.a, each.b)))
            for local, index in enumerate(stage)
            for each in layer_factors(self.layers[index], modules[index], rank, ep, ep_rank)
        )

    def saved_weights(self) -> Iterable[Weight]:
        """Those in a checkpoint."""
        if self.adapter:
            return factor_weights(self.factors(range(self.num_layers)))
        return self.without_frozen_tower.all_weights()

    @functools.cached_property
    def num_adapter_parameters(self) -> int:
        return sum(weight.size for weight in self.saved_weights()) if self.adapter else 0

    def first_weights(self, stage: range) -> Iterator[Weight]:
        """What a stage holds before its layers."""
        if stage.start == 0:
            yield from self.tower.weights if self.tower else ()
            yield self._embedding("embedding.word_embeddings.weight")

    def last_weights(self, stage: range) -> Iterator[Weight]:
        """What it holds after them. With tied embeddings, the last stage of a pipeline has its own copy of them."""
        if stage.stop == self.num_layers:
            yield self._in_body(norm_weight("norm", "decoder.final_layernorm", self.hidden_size))
            if not self.tied_embeddings:
                head = plain("lm_head.weight", MEGATRON_HEAD, self.vocab_size, self.hidden_size, split=0)
                yield self.names.sglang(head._replace(hf=self.names.head))
            elif stage.start > 0:
                yield self._embedding(MEGATRON_HEAD)

    def _in_layer(self, weight: Weight, index: int, local: int) -> Weight:
        prefixes = f"{self.names.body}layers.{index}.", f"decoder.layers.{local}.", f"model.layers.{index}."
        return self.names.sglang(weight.under(*prefixes))

    def _embedding(self, megatron: str) -> Weight:
        weight = plain("embed_tokens.weight", megatron, self.vocab_size, self.hidden_size, split=0)
        return self._in_body(weight if self.names.engine_divides_embedding else weight._replace(most_parts=1))

    def _in_body(self, weight: Weight) -> Weight:
        return self.names.sglang(weight.under(self.names.body, "", "model."))
