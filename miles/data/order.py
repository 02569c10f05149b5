"""The order in which a run reads its prompts."""

import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from miles.data.prompts import PromptSet
from miles.sample import Sample


@dataclass(frozen=True, eq=False)
class Drawn:
    """What a run drew before its order changed: the numbers used, ascending, and each prompt's next epoch."""

    numbers: np.ndarray
    next_epochs: np.ndarray


class PromptOrder:
    """Maps the run's prompt counter to a prompt. It has no state, so the counter is all that a resume needs.

    After `drawn`, each source first ends its epoch with the prompts that the epoch has not had, new ones included.
    """

    def __init__(self, prompts: PromptSet, seed: int, shuffle: bool, drawn: Drawn | None = None) -> None:
        self._prompts = prompts
        self._seed = seed
        self._shuffle = shuffle
        self._pools = [pool for pool, _ in prompts.pools()]
        self._weights = [Fraction(str(weight)) for _, weight in prompts.pools()]
        self._permutation = functools.lru_cache(maxsize=2 * len(self._pools))(_permutation)
        self._used = drawn.numbers if drawn else np.empty(0, np.int64)
        self._first_epochs = [_rest_of_epoch(pool, drawn) for pool in self._pools]

    def at(self, number: int) -> Sample:
        """A new sample of the prompt in place `number`. Each weighted source goes through epochs of its own."""
        source, place = interleave(self._weights, number - int(np.searchsorted(self._used, number)))
        epoch, pool = self._first_epochs[source]
        if place >= len(pool):
            later, place = divmod(place - len(pool), len(self._pools[source]))
            epoch, pool = epoch + 1 + later, self._pools[source]
        if self._shuffle:
            place = self._permutation(f"{self._seed}/{source}/{epoch}", len(pool))[place]
        sample = self._prompts.sample(pool[place])
        sample.epoch = epoch
        return sample


def _rest_of_epoch(pool: range, drawn: Drawn | None) -> tuple[int, range | np.ndarray]:
    if drawn is None:
        return 0, pool
    next_epochs = drawn.next_epochs[pool.start : pool.stop]
    epoch = max(0, int(next_epochs.max()) - 1)
    return epoch, pool.start + np.flatnonzero(next_epochs <= epoch)


def interleave(weights: Sequence[Fraction], number: int) -> tuple[int, int]:
    """The source of draw `number`, and how many earlier draws it had. Each source's draws are evenly spread."""
    for source, weight in enumerate(weights[:-1]):
        share = weight / sum(weights[source:])
        earlier = math.ceil(number * share)
        if math.ceil((number + 1) * share) > earlier:
            return source, earlier
        number -= earlier
    return len(weights) - 1, number


def _permutation(key: str, size: int) -> np.ndarray:
    # RandomState is the generator whose stream NumPy keeps the same across versions.
    return np.random.RandomState(list(hashlib.sha256(key.encode()).digest())).permutation(size)
