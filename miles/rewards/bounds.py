"""The bounds on rewards' concurrent calls."""

import asyncio
import contextlib

from miles.config.inputs import RewardConfig
from miles.rewards.terms import JUDGE, REMOTE, Term

_JUDGE_CALLS = 32


class Bounds:
    """One for each plug-in and each server. A run's graders share them, so that more sources make no more calls."""

    def __init__(self) -> None:
        self._slots: dict[tuple[str, str | None, int], asyncio.Semaphore] = {}

    def slot(self, term: Term, config: RewardConfig) -> contextlib.AbstractAsyncContextManager[None]:
        """To hold during a call. A plug-in has no bound by default, because its calls may wait for each other."""
        most = config.concurrency or (_JUDGE_CALLS if term.function == JUDGE else None)
        if most is None or term.runs_in_worker:
            return contextlib.nullcontext()
        url = {JUDGE: config.judge_url, REMOTE: config.url}.get(term.function)
        return self._slots.setdefault((term.function, url, most), asyncio.Semaphore(most))
