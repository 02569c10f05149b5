"""What the trainer learns from: token ids, and arrays about them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from miles.models.vision.places import Placed
from miles.stored import Ticket, Tokens
from miles.trainer.trie import Array

UNROUTED = -1
T = TypeVar("T")


@dataclass(frozen=True)
class Distributions:
    """What tokens were drawn from: each one's temperature and the size of its support. 0 is the whole vocabulary."""

    temperatures: Array
    sizes: Array
    supports: Array  # Their ids, one support after another.

    @classmethod
    def plain(cls, count: int, temperature: float) -> "Distributions":
        return cls(np.full(count, temperature), np.zeros(count, np.int32), np.empty(0, np.int32))

    @classmethod
    def join(cls, parts: Sequence["Distributions"]) -> "Distributions":
        return cls(*map(np.concatenate, zip(*((p.temperatures, p.sizes, p.supports) for p in parts), strict=True)))

    def select(self, which: Array) -> "Distributions":
        """`which` are indices."""
        sizes, starts = self.sizes[which], (np.cumsum(self.sizes) - self.sizes)[which]
        places = np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())
        return Distributions(self.temperatures[which], sizes, self.supports[places])


@dataclass(frozen=True)
class Datum:
    """One sequence to train on, up to its last scored token."""

    ids: Array
    is_scored: Array  # For each of `ids`.
    # What a loss gets, by name: an entry for each scored token, or one float for all. A batch's have the same names.
    # The trainer adds `targets`, `places`, `nodes` and `entropy`, so those are taken.
    arrays: dict[str, Array | float]
    experts: Array | None = None  # That the policy is to use, by input, layer and choice. Where UNROUTED, it chooses.
    distributions: Distributions | None = None  # Of the scored tokens, unless all are plain at the run's temperature.
    images: tuple[tuple[int, Placed], ...] = ()  # Each with a number that only equal images share within a batch.

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.is_scored))

    @property
    def inputs(self) -> int:
        return len(self.ids) - 1


@dataclass(frozen=True)
class StoredDatum:
    """A datum whose scored tokens are a reply in a depot. A rank fetches them, and the driver packs without."""

    ids: Array  # The prompt, and the reply's first few.
    start: int  # Of the reply.
    reply: Ticket
    arrays: dict[str, Any]  # One value each, for all tokens.
    logprobs_name: str  # Of the one that stands for the reply's log-probabilities.
    experts = None
    images = ()

    @property
    def count(self) -> int:
        return self.reply.length

    @property
    def inputs(self) -> int:
        return self.start + self.count - 1

    def whole(self, tokens: Tokens) -> Datum:
        ids = np.concatenate([self.ids[: self.start], tokens[0]])
        arrays = self.arrays | {self.logprobs_name: np.array(tokens[1], np.float32)}
        return Datum(ids, np.arange(len(ids)) >= self.start, arrays)


AnyDatum = Datum | StoredDatum


@dataclass(frozen=True)
class StepBatch(Generic[T]):
    """A step's datums, or one replica's micro-batches of them. A scored token's place is its number in the step."""

    updates: list[list[T]]  # For each optimizer step. One whose gradient is 0 is empty.
    lengths: Array  # The scored tokens of each trajectory, which is one datum or several in a row.
    has_gradient: bool  # If not, the datums are only measured. They then have no backward pass, and no `lengths`.
    metrics: dict[str, float]
    # A step with one update may come in parts, whose gradients add up. Then the rest is of this part alone.
    carried: float = 0.0  # The factor on what the parts before it have added up. 0 if there are none.
    is_last: bool = True
