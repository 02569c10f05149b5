"""Where a step's wall time goes."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_ALWAYS = ("rollout", "train", "sync", "switch")
_OUTSIDE_THE_STEP = ("eval", "save")


class Stopwatch:
    """A timer of a step's phases. Time in a phase that is inside another counts only for the inner one."""

    def __init__(self) -> None:
        self.on_switch: Callable[[str], None] = lambda phase: None
        self._phase = "other"
        self._since = time.perf_counter()
        self._seconds: dict[str, float] = defaultdict(float)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer = self._switch_to(name)
        try:
            yield
        finally:
            self._switch_to(outer)

    def lap(self) -> dict[str, float]:
        """The time since the last lap, as metrics. An evaluation in it belongs to the step before."""
        self._switch_to(self._phase)
        seconds, self._seconds = dict.fromkeys(_ALWAYS, 0.0) | self._seconds, defaultdict(float)
        seconds["step"] = sum(value for name, value in seconds.items() if name not in _OUTSIDE_THE_STEP)
        return {f"time/{name}": round(value, 4) for name, value in seconds.items() if name != "eval"}

    def _switch_to(self, name: str) -> str:
        now, before = time.perf_counter(), self._phase
        self._seconds[before] += now - self._since
        self._phase, self._since = name, now
        self.on_switch(name)
        return before
