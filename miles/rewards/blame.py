"""Tells a failure that is the reply's doing from an outage, and scores the reply for it."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Sequence

from miles.rewards.scores import BadReply, Result, RewardError, RewardFailure
from miles.sample import Sample


class CheckedReward:
    """Calls one reward. It blames a reply that fails again between two calls that score another, the control."""

    def __init__(self, call: Callable[[Sample], Awaitable[Result]]) -> None:
        self._call = call
        self._control: tuple[float, Sample] | None = None
        self._in_flight = 0
        self._is_settled = asyncio.Event()  # There is a control, or no call that could give one.

    async def score(self, sample: Sample) -> Result:
        """A RewardError is returned only if there is no control to decide by."""
        result = await self._attempt(sample)
        if type(result) is RewardError:  # Unlike a time-out, it is cheap to repeat.
            result = await self._attempt(sample)
        if not isinstance(result, RewardError):
            return result
        if not self._control:
            await self._is_settled.wait()
        if not self._control:
            return result
        if not await self._is_up():
            return RewardFailure(str(result))
        if not isinstance(result := await self._attempt(sample), RewardError):
            return result
        return BadReply(str(result)) if await self._is_up() else RewardFailure(str(result))

    async def _attempt(self, sample: Sample) -> Result:
        self._in_flight += 1
        self._is_settled.clear()
        try:
            result = await self._call(sample)
            # The best reply is the likeliest to have gone all the way, such as past a check of its form to a judge.
            if isinstance(result, dict) and (not self._control or result["reward"] >= self._control[0]):
                self._control = result["reward"], unscored(sample)
            return result
        finally:
            self._in_flight -= 1
            if self._control or not self._in_flight:
                self._is_settled.set()

    async def _is_up(self) -> bool:
        if control := self._control:
            if isinstance(await self._call(unscored(control[1])), dict):
                return True
            self._control = None if self._control is control else self._control
        return False


def unscored(sample: Sample) -> Sample:
    """A copy that a reward may write on."""
    twin = copy.copy(sample)
    twin.reward, twin.reward_parts, twin.metadata = None, {}, dict(sample.metadata)
    twin.reward_notes = {}
    return twin


def penalize(samples: Sequence[Sample]) -> None:
    """A blamed reply gets no more than 0, and no more than the worst of these."""
    worst = min([0.0, *(sample.reward for sample in samples if sample.reward is not None)])
    for sample in samples:
        sample.reward = worst if sample.penalized else sample.reward
