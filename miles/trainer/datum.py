"""What the trainer learns from: token ids, and arrays about them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from miles.models.vision.places import Placed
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


@dataclass(frozen=True)
class StepBatch(Generic[T]):
    """A step's datums, or one replica's micro-batches of them. A scored token's place is its number in the step."""

    updates: list[list[T]]  # For each optimizer step. One whose gradient is 0 is empty.
    lengths: Array  # The scored tokens of each trajectory, which is one datum or several in a row.
    has_gradient: bool  # If not, the datums are only measured. They then have no backward pass, and no `lengths`.
    metrics: dict[str, float]
