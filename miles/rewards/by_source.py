"""Chooses each sample's reward by its source."""

import asyncio
import contextlib
from collections.abc import Mapping

from miles.rewards.grader import Grader, NoReward
from miles.rewards.parts import KnownParts
from miles.sample import Sample, Status

Graders = Mapping[str | None, Grader]  # By source. None stands for the entries that have no name.


class SourceGrader(Grader):
    """Hands each sample to its source's grader. Sources with the same reward share one.

    `graders` are those of the training data, held out or not. `sets` has those of each set of `eval.path`.
    """

    def __init__(self, graders: Graders, sets: Mapping[str, Graders], plugins: dict[str, str]) -> None:
        self.graders, self.plugins = graders, plugins
        self.sets = {name: SourceGrader(own, {}, {}) for name, own in sets.items()}
        self.per_sample = all(each.per_sample for each in graders.values())
        self.has_judge = any(each.has_judge for each in [*graders.values(), *self.sets.values()])

    def known_parts(self) -> KnownParts:
        each = [grader.known_parts() for grader in self.graders.values()]
        return KnownParts(
            frozenset().union(*(own.names for own in each)), frozenset().union(*(own.prefixes for own in each))
        )

    async def __aenter__(self) -> Grader:
        async with contextlib.AsyncExitStack() as stack:
            for grader in {each for owner in (self, *self.sets.values()) for each in owner.graders.values()}:
                await stack.enter_async_context(grader)
            self._stack = stack.pop_all()
        return self

    async def score_early(self, samples: list[Sample]) -> None:
        await asyncio.gather(*(grader.score_early(own) for grader, own in self._shared_out(samples).items()))

    async def score(self, samples: list[Sample]) -> None:
        await asyncio.gather(*(grader.score(own) for grader, own in self._shared_out(samples).items()))

    def find(self, source: str | None) -> Grader | None:
        """Where there is only one, it also gets the samples that a plug-in has made without a source."""
        distinct = set(self.graders.values())
        return self.graders.get(source) or (distinct.pop() if len(distinct) == 1 else None)

    def _shared_out(self, samples: list[Sample]) -> dict[Grader, list[Sample]]:
        shares: dict[Grader, list[Sample]] = {}
        for sample in samples:
            if grader := self.find(sample.source):
                shares.setdefault(grader, []).append(sample)
            elif sample.reward is None and sample.status is not Status.FAILED:
                known = ", ".join(map(str, self.graders))
                sample.fail(
                    f"The sample's source is {sample.source!r}, which has no reward. Set it to one of: {known}."
                )
        return shares


def for_set(grader: Grader, name: str | None) -> Grader:
    """The grader of an evaluation set. An evaluation set may share a source's name, and not its reward."""
    return grader.sets.get(name or "", grader) if isinstance(grader, SourceGrader) else grader


def for_source(grader: Grader, source: str | None) -> Grader:
    return (grader.find(source) or NoReward()) if isinstance(grader, SourceGrader) else grader


def has_own_reward(grader: Grader, source: str | None) -> bool:
    return isinstance(grader, SourceGrader) and not isinstance(for_source(grader, source), NoReward)
