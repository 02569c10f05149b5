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
    """What a run drew before its order changed: the numbers used, ascending, and each prompt's next epoch.

    That is -1 for a prompt that the run did not have.
    """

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
        self._unfinished = [_unfinished_epochs(pool, drawn) for pool in self._pools]

    def at(self, number: int) -> Sample:
        """A new sample of the prompt in place `number`. Each weighted source goes through epochs of its own."""
        source, place = interleave(self._weights, number - int(np.searchsorted(self._used, number)))
        epoch, pool, place = self._locate(source, place)
        if self._shuffle:
            place = self._permutation(f"{self._seed}/{source}/{epoch}", len(pool))[place]
        sample = self._prompts.sample(pool[place])
        sample.epoch = epoch
        return sample

    def _locate(self, source: int, place: int) -> tuple[int, range | np.ndarray, int]:
        """The epoch of a source's draw, the prompts that the epoch draws from, and the draw's place among them."""
        next_epoch = 0
        for epoch, rest in self._unfinished[source]:
            if place < len(rest):
                return epoch, rest, place
            next_epoch, place = epoch + 1, place - len(rest)
        later, place = divmod(place, len(self._pools[source]))
        return next_epoch + later, self._pools[source], place


def _unfinished_epochs(pool: range, drawn: Drawn | None) -> list[tuple[int, np.ndarray]]:
    """Each with the prompts that it lacks. Slow prompts of the one before the last may have been in flight."""
    if drawn is None:
        return []
    next_epochs = drawn.next_epochs[pool.start : pool.stop]
    last = max(0, int(next_epochs.max()) - 1)
    before = [(last - 1, pool.start + np.flatnonzero(next_epochs == last - 1))] if last else []
    return [*before, (last, pool.start + np.flatnonzero(next_epochs <= last))]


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
