"""What travels to a rank: each sample as a few arrays. The rank builds the trie, so that the driver does not."""

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np

from miles.trainer.distributions import Distributions
from miles.trainer.trie import Array, Trie, build_trie

UNROUTED = -1


@dataclass(frozen=True)
class Scored:
    """The tokens that the loss covers. Each array has one entry for each."""

    rows: Array  # The input that predicts the token: its node in a trie.
    targets: Array
    places: Array  # Among the scored tokens of the whole step, which are numbered one trajectory after another.
    advantages: Array
    weights: Array  # The token's share in its update's loss, which is then a plain sum however the batch is cut.
    engine_logprobs: Array
    off_policy: Array

    def arrays(self) -> list[Array]:
        return [getattr(self, field.name) for field in dataclasses.fields(self)]

    def select(self, which: Array) -> "Scored":
        return Scored(*(array[which] for array in self.arrays()))


_NOTHING = Scored(*(np.empty(0, kind) for kind in (*[np.int32] * 3, *[np.float32] * 3, np.bool_)))


@dataclass(frozen=True)
class Line:
    """A sample, up to its last scored token."""

    ids: Array
    is_scored: Array  # For each of `ids`.
    experts: Array | None  # The engine's choices, by input and layer, if they are replayed.
    first_place: int
    weight: float
    # For each scored token. One advantage may stand for all.
    advantages: float | Array
    engine_logprobs: Array
    off_policy: Array
    distributions: Distributions | None = None

    def keys(self) -> Array:
        """The inputs in the low 32 bits. A digest of the experts above them keeps differently routed tokens apart."""
        inputs = self.ids[:-1]
        if self.experts is None:
            return inputs
        rows = self.experts.reshape(len(inputs), -1)
        return (rows @ _digest_factors(rows.shape[1]) << 32) | inputs

    def scored(self, path: Array) -> Scored:
        """`path` has the node of each input."""
        count = len(self.engine_logprobs)
        return Scored(
            rows=path[self.is_scored[1:]],
            targets=self.ids[self.is_scored],
            places=np.arange(self.first_place, self.first_place + count, dtype=np.int32),
            advantages=np.full(count, self.advantages, np.float32),
            weights=np.full(count, self.weight, np.float32),
            engine_logprobs=self.engine_logprobs,
            off_policy=self.off_policy,
        )


@functools.cache
def _digest_factors(count: int) -> Array:
    return np.random.default_rng(0).integers(2**32, size=count) | 1


@dataclass(frozen=True)
class MicroBatch:
    lines: list[Line]
    share_prefix: bool
    widest: int  # The nodes of the largest trie that any replica computes at the same time.

    @property
    def trie(self) -> Trie:
        return self._built[0]

    @functools.cached_property
    def scored(self) -> Scored:
        parts = [_NOTHING, *map(Line.scored, self.lines, self._built[1])]
        return Scored(*map(np.concatenate, zip(*map(Scored.arrays, parts), strict=True)))

    def distributions(self, temperature: float) -> Distributions | None:
        """For each of `scored`, unless all were drawn from the whole vocabulary at this temperature."""
        if not any(line.distributions for line in self.lines):
            return None
        return Distributions.join(
            [line.distributions or Distributions.plain(len(line.off_policy), temperature) for line in self.lines]
        )

    def experts(self, nodes: int, layers: int, chosen: int) -> Array:
        """By node and layer. `nodes` counts any padding after the trie."""
        experts = np.full((nodes, layers, chosen), UNROUTED, np.int16)
        for line, path in zip(self.lines, self._built[1], strict=True):
            assert line.experts is not None
            experts[path] = line.experts
        return experts

    @functools.cached_property
    def _built(self) -> tuple[Trie, list[Array]]:
        return build_trie([line.keys() for line in self.lines], self.share_prefix)
