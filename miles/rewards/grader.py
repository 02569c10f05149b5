"""Scores samples with the configured rewards."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from miles.config.entries import GYM_ITEM
from miles.config.inputs import RewardConfig
from miles.data.keys import lookup
from miles.data.problems import BadRecord
from miles.errors import Problems
from miles.rewards.blame import CheckedReward, penalize, unscored
from miles.rewards.bounds import Bounds
from miles.rewards.builtin import COMPARISONS, label_problem
from miles.rewards.judge import Judge, score_without_asking
from miles.rewards.parts import KnownParts
from miles.rewards.pool import WorkerPool
from miles.rewards.scores import BadReply, Result, RewardError, RewardFailure, RewardTimeout, Score, raised, to_results
from miles.rewards.terms import GYM_REWARDS, JUDGE, REMOTE, Term, is_http, read_group_term, read_sums
from miles.sample import Sample, Status
from miles.secrecy import masked

_TIMED_OUT = "timed_out"
_LONGEST_NOTE = 20_000  # Characters. Each checkpoint holds the notes of the groups that wait.
_SLICES = 10  # Of a deadline. While another plug-in blocks the driver, a waiting call loses only one.

T = TypeVar("T")


class Grader:
    """Scores samples. It checks the rewards when it is made, and runs their workers inside `async with`.

    Give `check_record` to `load_prompts` as `check`, so that data which cannot be graded is refused at start-up.
    """

    has_judge = False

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
        if self._has_remote and not is_http(config.url):
            problems.add("The remote reward needs reward.url, such as http://localhost:8000/score.")
        with problems.collect():
            self._judge = Judge(config) if any(term.function == JUDGE for term in self._terms) else None
        problems.raise_any()
        self.bounds, self.has_judge = Bounds(), self._judge is not None
        self.per_sample = self._group_term is None
        self._checked = {term.key: CheckedReward(functools.partial(self._call_on_one, term)) for term in self._terms}
        self.compares_to_label = any(term.function in COMPARISONS for term in self._terms)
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
            if term.function in GYM_REWARDS.values() and GYM_ITEM not in metadata:
                return "the gym reward scores only the items of a gym: task. Give this source another reward."
        return None

    def known_parts(self) -> KnownParts:
        together = [self._group_term] if self._group_term else []
        extra = [_TIMED_OUT] if self._config.on_timeout is not None else []
        return KnownParts.of((terms + together for terms in self._sums.values()), extra)

    async def __aenter__(self) -> "Grader":
        config = self._config
        async with contextlib.AsyncExitStack() as stack:
            if names := sorted({t.function for t in self._terms if t.runs_in_worker}):
                size = config.workers or min(16, len(os.sched_getaffinity(0)))
                self._pool = await stack.enter_async_context(WorkerPool(names, size, config.timeout_s))
            if self._has_remote:
                from miles.rewards.remote import RemoteReward  # Keeps aiohttp out of the workers.

                remote = RemoteReward("reward.url", str(config.url), config.token, config.timeout_s, config.concurrency)
                self._remote = await stack.enter_async_context(remote)
            if self._judge:
                await stack.enter_async_context(self._judge)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def score_early(self, samples: list[Sample]) -> None:
        """Scores a trajectory before the rest of its group has ended, where that can be done."""
        if self.per_sample:
            await self._score(samples, is_last_chance=False)

    async def score(self, samples: list[Sample]) -> None:
        """Gives each of a group's samples a reward, or fails it. Leaves alone those that have failed or have one."""
        await self._score(samples, is_last_chance=True)
        penalize(samples)

    async def _score(self, samples: list[Sample], is_last_chance: bool) -> None:
        pending = [s for s in samples if s.status is not Status.FAILED and s.reward is None]
        results = list(zip(pending, await _together(list(map(self._score_alone, pending))), strict=True))
        left = [
            (sample, own)
            for sample, own in results
            if sample.status is not Status.FAILED and all(isinstance(result, dict) for _, result in own)
        ]
        if self._group_term and left:
            together = await self._score_together(self._group_term, [sample for sample, _ in left])
            for (_, own), result in zip(left, together, strict=True):
                own.append((self._group_term, result))
        for sample, own in results:
            if sample.status is not Status.FAILED:
                self._conclude(sample, own, is_last_chance)

    def _conclude(self, sample: Sample, results: list[tuple[Term, Result]], is_last_chance: bool) -> None:
        scores = [(term, result) for term, result in results if isinstance(result, dict)]
        failures = {type(r): f"The reward {term.function} {r}" for term, r in results if not isinstance(r, dict)}
        sample.reward_notes = sample.reward_notes | _notes(results)
        if not failures:
            sample.reward = sum(term.weight * score["reward"] for term, score in scores)
            sample.reward_parts |= _parts(scores, count_timeouts=self._config.on_timeout is not None)
        elif BadReply in failures:
            sample.reward, sample.error, sample.penalized = 0.0, masked(failures[BadReply]), True
        elif is_last_chance or RewardFailure in failures:
            sample.fail(next(iter(failures.values())))

    def _terms_for(self, metadata: dict[str, Any]) -> list[Term]:
        field = self._config.by
        if field is None:
            return self._sums[None]
        try:
            found = lookup(metadata, field)
        except BadRecord as problem:
            raise RewardFailure(str(problem)) from None
        if found is None:
            raise RewardFailure(f'no "{field}" field to choose the reward by. Add it, or change reward.by.')
        if (value := str(found).strip()) not in self._sums:
            known = ", ".join(map(str, self._sums))
            raise RewardFailure(
                f'"{field}" is {value!r:.60}, which has no reward. Add it to reward.function ({known}).'
            )
        return self._sums[value]

    async def _score_alone(self, sample: Sample) -> list[tuple[Term, Result]]:
        try:
            terms = self._terms_for(sample.metadata)
        except RewardFailure as failure:
            sample.fail(str(failure))
            return []
        results = await _together([self._score_term(term, sample) for term in terms])
        return list(zip(terms, results, strict=True))

    async def _score_term(self, term: Term, sample: Sample) -> Result:
        """What no server has scored must not become the control, by which an outage is told."""
        known = score_without_asking(sample) if term.function == JUDGE else None
        return known or await self._checked[term.key].score(sample)

    async def _score_together(self, term: Term, samples: list[Sample]) -> list[Result]:
        """After an error, each reply is tried in a group of its own copies, and the rest are scored without the bad."""
        results = await self._call(term, samples)
        if not any(isinstance(result, RewardError) for result in results):
            return results
        alone = await asyncio.gather(*map(self._checked[term.key].score, samples))
        rest = [sample for sample, result in zip(samples, alone, strict=True) if not isinstance(result, BadReply)]
        again = iter(await self._call(term, rest) if rest else [])
        return [result if isinstance(result, BadReply) else next(again) for result in alone]

    async def _call_on_one(self, term: Term, sample: Sample) -> Result:
        argument = [unscored(sample), unscored(sample)] if term is self._group_term else sample
        return (await self._call(term, argument))[0]

    async def _call(self, term: Term, argument: Sample | list[Sample]) -> list[Result]:
        count = len(argument) if isinstance(argument, list) else 1
        try:
            async with self.bounds.slot(term, self._config):  # Each deadline begins inside.
                if term.coroutine:
                    return await _call_async(term.coroutine, argument, self._config.timeout_s)
                if term.function == REMOTE and isinstance(argument, Sample):
                    return to_results(await self._remote.call(argument), None)
                if term.function == JUDGE and self._judge and isinstance(argument, Sample):
                    return to_results(await self._judge.call(argument), None)
                return await self._pool.call(term.function, argument)
        except RewardFailure as failure:
            if isinstance(failure, RewardTimeout) and self._config.on_timeout is not None:
                return [Score({"reward": self._config.on_timeout, _TIMED_OUT: 1.0})] * count
            return [failure] * count


class NoReward(Grader):
    """Takes every record, and leaves the rewards that episodes have given, but for their penalties."""

    def __init__(self) -> None:
        self.per_sample, self.plugins = True, {}

    def check_record(self, label: Any, metadata: dict[str, Any]) -> None:
        pass

    def known_parts(self) -> KnownParts:
        return KnownParts()

    async def __aenter__(self) -> Grader:
        return self

    async def __aexit__(self, *_: object) -> None:
        pass

    async def score_early(self, samples: list[Sample]) -> None:
        pass

    async def score(self, samples: list[Sample]) -> None:
        penalize(samples)


async def _together(calls: Sequence[Awaitable[T]]) -> list[T]:
    """Most often there is one, and a task for it would cost more than the rest of its way through the driver."""
    return [await calls[0]] if len(calls) == 1 else await asyncio.gather(*calls)


async def _call_async(
    function: Callable[[Any], Any], argument: Sample | list[Sample], timeout_s: float
) -> list[Result]:
    group_size = len(argument) if isinstance(argument, list) else None

    async def guarded() -> list[Result]:
        try:
            return to_results(await function(argument), group_size)
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return [raised(error)] * (group_size or 1)

    # Not `wait_for`, which would wait for ever on a reward that swallows its cancellation.
    task = asyncio.create_task(guarded())
    try:
        for _ in range(_SLICES):
            if (await asyncio.wait([task], timeout=timeout_s / _SLICES))[0]:
                return task.result()
        raise RewardTimeout.after(timeout_s)
    finally:
        task.cancel()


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


def _notes(results: list[tuple[Term, Result]]) -> dict[str, str]:
    """Named as parts are. A secret is hidden first, because a cut through it would leave a piece."""
    notes: dict[str, str] = {}
    for term, result in results:
        prefix = f"{term.name}/" if len(results) > 1 else ""
        notes |= {prefix + name: _shortened(masked(text)) for name, text in result.notes.items()}
    return notes


def _shortened(text: str) -> str:
    half, excess = _LONGEST_NOTE // 2, len(text) - _LONGEST_NOTE
    return f"{text[:half]}\n[{excess:,} characters left out]\n{text[-half:]}" if excess > 0 else text
