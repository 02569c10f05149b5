"""Scores samples with the configured rewards."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from miles.config.inputs import RewardConfig, plain_name
from miles.errors import Problems
from miles.rewards.builtin import COMPARISONS, label_problem
from miles.rewards.pool import WorkerPool
from miles.rewards.scores import RewardFailure, RewardTimeout, Score, describe, to_scores
from miles.rewards.terms import REMOTE, Term, read_group_term, read_sums
from miles.sample import Sample, Status

_TIMED_OUT = "timed_out"
_SLICES = 10  # Of a deadline. While another plug-in blocks the driver, a waiting call loses only one.


class Grader:
    """Checks the rewards when it is made, and runs their workers inside `async with`.

    Give `check_record` to `load_prompts` as `check`, so that data which cannot be graded is refused at start-up.
    """

    def __init__(self, config: RewardConfig) -> None:
        self._config = config
        self._group_term: Term | None = None
        self._sums: dict[str | None, list[Term]] = {}
        problems = Problems()
        with problems.collect():
            self._sums = read_sums(config)
        if config.group_function:
            with problems.collect():
                self._group_term = read_group_term(config.group_function)
        self._terms = [term for terms in self._sums.values() for term in terms]
        self._terms += [self._group_term] if self._group_term else []
        self._has_remote = any(term.function == REMOTE for term in self._terms)
        if self._has_remote and not _is_http(config.url):
            problems.add("The remote reward needs reward.url, such as http://localhost:8000/score.")
        problems.raise_any()
        self.per_sample = self._group_term is None
        self.plugins = {term.key: term.function for term in self._terms if term.is_plugin}

    def check_record(self, label: Any, metadata: dict[str, Any]) -> str | None:
        """Why a record with this label and metadata cannot be graded, if it cannot."""
        try:
            terms = self._terms_for(metadata)
        except RewardFailure as failure:
            return str(failure)
        for term in terms:
            if term.function in COMPARISONS and (problem := label_problem(term.function, label)):
                others = ", ".join(f'"{name}"' for name in list(metadata)[:12]) or "none"
                return f"{problem} Fix the record, or set data.label_key (the other fields: {others})."
        return None

    async def __aenter__(self) -> "Grader":
        config = self._config
        async with contextlib.AsyncExitStack() as stack:
            if names := sorted({t.function for t in self._terms if not t.coroutine and t.function != REMOTE}):
                size = config.workers or min(16, len(os.sched_getaffinity(0)))
                self._pool = await stack.enter_async_context(WorkerPool(names, size, config.timeout_s))
            if self._has_remote:
                from miles.rewards.remote import RemoteReward  # Keeps aiohttp out of the workers.

                remote = RemoteReward(str(config.url), config.token, config.timeout_s)
                self._remote = await stack.enter_async_context(remote)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def score(self, samples: list[Sample]) -> None:
        """Gives each of a group's samples a reward, or fails it. Leaves alone those that have failed or have one."""
        pending = [s for s in samples if s.status is not Status.FAILED and s.reward is None]
        scores = await asyncio.gather(*map(self._score_alone, pending))
        left = [(s, own) for s, own in zip(pending, scores, strict=True) if s.status is not Status.FAILED]
        if self._group_term and left:
            results = await self._call(self._group_term, [sample for sample, _ in left])
            for (sample, own), result in zip(left, results, strict=True):
                _keep(sample, own, self._group_term, result)
        for sample, own in left:
            if sample.status is not Status.FAILED:
                sample.reward = sum(term.weight * score["reward"] for term, score in own)
                sample.reward_parts |= _parts(own, count_timeouts=self._config.on_timeout is not None)

    def _terms_for(self, metadata: dict[str, Any]) -> list[Term]:
        field = self._config.by
        if field is None:
            return self._sums[None]
        if field not in metadata:
            field = next((name for name in metadata if plain_name(name) == plain_name(field or "")), field)
        if field not in metadata:
            raise RewardFailure(f'no "{field}" field to choose the reward by. Add it, or change reward.by.')
        if (value := str(metadata[field]).strip()) not in self._sums:
            known = ", ".join(map(str, self._sums))
            raise RewardFailure(
                f'"{field}" is {value!r:.60}, which has no reward. Add it to reward.function ({known}).'
            )
        return self._sums[value]

    async def _score_alone(self, sample: Sample) -> list[tuple[Term, Score]]:
        own: list[tuple[Term, Score]] = []
        try:
            terms = self._terms_for(sample.metadata)
        except RewardFailure as failure:
            sample.fail(str(failure))
            return own
        for term, [result] in zip(terms, await asyncio.gather(*(self._call(t, sample) for t in terms)), strict=True):
            _keep(sample, own, term, result)
        return own

    async def _call(self, term: Term, argument: Sample | list[Sample]) -> list[Score | str]:
        count = len(argument) if isinstance(argument, list) else 1
        try:
            if term.coroutine:
                return await _call_async(term.coroutine, argument, self._config.timeout_s)
            if term.function == REMOTE and isinstance(argument, Sample):
                return to_scores(await self._remote.call(argument), None)
            return await self._pool.call(term.function, argument)
        except RewardFailure as failure:
            if isinstance(failure, RewardTimeout) and self._config.on_timeout is not None:
                return [{"reward": self._config.on_timeout, _TIMED_OUT: 1.0}] * count
            return [str(failure)] * count


class NoReward(Grader):
    """Takes every record, and leaves every sample's reward as it is."""

    def __init__(self) -> None:
        self.per_sample, self.plugins = False, {}

    def check_record(self, label: Any, metadata: dict[str, Any]) -> None:
        pass

    async def __aenter__(self) -> Grader:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    async def score(self, samples: list[Sample]) -> None:
        pass


async def _call_async(
    function: Callable[[Any], Any], argument: Sample | list[Sample], timeout_s: float
) -> list[Score | str]:
    group_size = len(argument) if isinstance(argument, list) else None

    async def guarded() -> list[Score | str]:
        try:
            return to_scores(await function(argument), group_size)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return [describe(error)] * (group_size or 1)

    # Not `wait_for`, which would wait for ever on a reward that swallows its cancellation.
    task = asyncio.create_task(guarded())
    try:
        for _ in range(_SLICES):
            if (await asyncio.wait([task], timeout=timeout_s / _SLICES))[0]:
                return task.result()
        raise RewardTimeout.after(timeout_s)
    finally:
        task.cancel()


def _keep(sample: Sample, own: list[tuple[Term, Score]], term: Term, result: Score | str) -> None:
    if isinstance(result, str):
        sample.fail(f"The reward {term.function} {result}")
    else:
        own.append((term, result))


def _parts(scores: list[tuple[Term, Score]], count_timeouts: bool) -> dict[str, float]:
    """What to log. In a sum each term is a part, unweighted, and its own parts go under its name."""
    parts = {_TIMED_OUT: float(any(score.get(_TIMED_OUT) for _, score in scores))} if count_timeouts else {}
    counted = {"reward", *parts}
    for term, score in scores:
        prefix = f"{term.name}/" if len(scores) > 1 else ""
        if prefix:
            parts[term.name] = score["reward"]
        parts |= {prefix + name: value for name, value in score.items() if name not in counted}
    return parts


def _is_http(url: str | None) -> bool:
    try:
        parsed = urlsplit(url or "")
        return parsed.scheme in ("http", "https") and bool(parsed.hostname) and parsed.port != 0
    except ValueError:
        return False
