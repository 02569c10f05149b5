"""The order in which a run reads its prompts."""

import functools
import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from miles.data.prompts import PromptSet
from miles.sample import Sample


class PromptOrder:
    """Maps the run's prompt counter to a prompt. It has no state, so the counter is all that a resume needs."""

    def __init__(self, prompts: PromptSet, seed: int, shuffle: bool) -> None:
        self._prompts = prompts
        self._seed = seed
        self._shuffle = shuffle
        self._pools = [pool for pool, _ in prompts.pools()]
        self._weights = [Fraction(str(weight)) for _, weight in prompts.pools()]
        self._permutation = functools.lru_cache(maxsize=2 * len(self._pools))(_permutation)

    def at(self, number: int) -> Sample:
        """A new sample of the prompt in place `number`. Each weighted source goes through epochs of its own."""
        source, drawn = interleave(self._weights, number)
        pool = self._pools[source]
        epoch, place = divmod(drawn, len(pool))
        if self._shuffle:
            place = self._permutation(f"{self._seed}/{source}/{epoch}", len(pool))[place]
        sample = self._prompts.sample(pool[place])
        sample.epoch = epoch
        return sample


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
