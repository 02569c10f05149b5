"""A model's shape, and the names of its tensors on both sides."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from miles.models.families import EMBEDDING, FAMILIES, FINAL_NORM, HEAD, QK_NORM, Row


@dataclass(frozen=True)
class Rope:
    """The keys of a config's `rope_parameters`."""

    rope_type: str
    rope_theta: float
    factor: float = 1.0
    original_max_position_embeddings: int = 0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float = 1.0


@dataclass(frozen=True)
class Weight:
    """A family's `Row`, spelled out for one layer and expert."""

    hf: str
    megatron: str
    shape: tuple[int, ...]
    split: int | None
    expert: bool = False


@dataclass(frozen=True)
class ModelSpec:
    folder: Path
    family: str
    vocab_size: int
    hidden_size: int
    mlp_size: int  # Of one expert, if there are experts.
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    num_experts: int
    experts_per_token: int
    normalize_routing: bool
    norm_eps: float
    rope: Rope
    context_length: int
    tied_embeddings: bool
    eos_token_ids: tuple[int, ...]

    @property
    def query_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.num_kv_heads * self.head_dim

    @functools.cached_property
    def num_parameters(self) -> int:
        return sum(map(math.prod, self.tensors().values()))

    @property
    def has_qk_norm(self) -> bool:
        return QK_NORM[0] in FAMILIES[self.family].layer

    @property
    def flops_per_token(self) -> int:
        """Of a forward pass's matrix products, the LM head's included."""
        attention, router = 2 * (self.query_size + self.kv_size), self.num_experts
        mlp = 3 * self.mlp_size * max(1, self.experts_per_token)
        return 2 * self.hidden_size * (self.num_layers * (attention + router + mlp) + self.vocab_size)

    @property
    def flops_per_key(self) -> int:
        """What a forward pass adds to that for each key that the token attends to."""
        return 4 * self.num_layers * self.query_size

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of every tensor in a Hugging Face checkpoint, in a fixed order."""
        return {weight.hf: weight.shape for weight in self.weights(range(self.num_layers), range(self.num_experts))}

    def weights(self, layers: range, experts: range) -> Iterator[Weight]:
        """What a rank with these layers and experts holds. Megatron's names count layers from the rank's first."""
        family = FAMILIES[self.family]
        if layers.start == 0:
            yield Weight(EMBEDDING.hf, EMBEDDING.megatron, self._shape(EMBEDDING), EMBEDDING.split)
        for local_layer, layer in enumerate(layers):
            hf, megatron = f"model.layers.{layer}.", f"decoder.layers.{local_layer}."
            for row in family.layer:
                yield Weight(hf + row.hf, megatron + row.megatron, self._shape(row), row.split)
            for expert in experts:
                for row in family.expert:
                    names = hf + row.hf.format(expert=expert), megatron + row.megatron
                    yield Weight(*names, self._shape(row), row.split, expert=True)
        if layers.stop == self.num_layers:
            yield Weight(FINAL_NORM.hf, FINAL_NORM.megatron, self._shape(FINAL_NORM), FINAL_NORM.split)
            # With tied embeddings, the last stage of a pipeline has its own copy of them.
            if not self.tied_embeddings or layers.start > 0:
                name = EMBEDDING.hf if self.tied_embeddings else HEAD.hf
                yield Weight(name, HEAD.megatron, self._shape(HEAD), HEAD.split)

    def _shape(self, row: Row) -> tuple[int, ...]:
        return tuple(getattr(self, size) for size in row.shape)
