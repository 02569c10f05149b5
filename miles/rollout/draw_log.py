"""Brings each call's draws to the samples that a plug-in builds from its tokens."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from miles.draws import Draws
from miles.sample import Sample


class DrawLog:
    """Draws that no returned sample has yet, by their first token: its position, id and log-probability."""

    def __init__(self) -> None:
        self._open: dict[tuple[int, int, float], dict[Draws, int]] = defaultdict(dict)  # With each one's version.

    def add(self, draws: Iterable[Draws], version: int) -> None:
        for each in draws:
            self._open[_key(each)][each] = version

    def hand_out(self, samples: Sequence[Sample]) -> None:
        for sample in samples if self._open else ():
            sample.draws = [*sample.draws, *self._missing(sample)]
        for each in (each for sample in samples for each in sample.draws):
            if (key := _key(each)) in self._open:
                self._open[key].pop(each, None)
                if not self._open[key]:
                    del self._open[key]

    def forget_before(self, version: int) -> None:
        kept = ({each: v for each, v in found.items() if v >= version} for found in self._open.values())
        self._open = defaultdict(dict, {key: found for key, found in zip(self._open, kept, strict=True) if found})

    def _missing(self, sample: Sample) -> Iterable[Draws]:
        first, held = len(sample.prompt_ids), set(map(_key, sample.draws))
        ids, logprobs = sample.column("response_ids").tolist(), sample.column("logprobs").tolist()

        def shared(draws: Draws) -> int:
            own = slice(draws.start - first, draws.start - first + len(draws.ids))
            pairs = zip(draws.ids, draws.logprobs, ids[own], logprobs[own], strict=False)
            return sum((a, x) == (b, y) for a, x, b, y in pairs)

        for key in zip(itertools.count(first), ids, logprobs):
            if key in self._open and key not in held:
                yield max(self._open[key], key=shared)  # Replies to one prompt often begin alike.


def _key(draws: Draws) -> tuple[int, int, float]:
    return draws.start, draws.ids[0], draws.logprobs[0]
