"""The distribution that each scored token was drawn from, in the form that the trainer scores it under."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from miles.sample import Sample, column
from miles.trainer.trie import Array


@dataclass(frozen=True)
class Distributions:
    """Each token's temperature and the size of its support, in which 0 is the whole vocabulary."""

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


def drawn_from(sample: Sample, kept: Array, temperature: float) -> tuple[Distributions | None, Array]:
    """Of the reply's tokens at `kept`: the distributions, unless all are plain, and the engine's log-probabilities."""
    logprobs = np.array(column(sample, "logprobs"), np.float64)
    if not sample.draws:
        return None, logprobs[kept]
    ids, within = np.array(column(sample, "response_ids")), logprobs.copy()
    parts, count, sources = [Distributions.plain(1, temperature)], 1, np.zeros(len(ids), np.int64)
    for draws in sample.draws:
        places = np.arange(len(draws.ids)) + draws.start - len(sample.prompt_ids)
        own = np.flatnonzero((places >= 0) & (places < len(ids)))
        is_same = ids[places[own]] == np.array(draws.ids)[own]
        own = own[is_same & (logprobs[places[own]] == np.array(draws.logprobs)[own])]
        sources[places[own]], count = count + own, count + len(draws.ids)
        part = Distributions.plain(len(draws.ids), draws.temperature)
        if draws.sizes:
            part = Distributions(part.temperatures, np.array(draws.sizes), np.array(draws.supports))
            within[places[own]] = np.array(draws.support_logprobs)[own]
        parts.append(part)
    return Distributions.join(parts).select(sources[kept]), within[kept]
