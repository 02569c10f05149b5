"""A run's metrics since its last change, and how to tell a trend in them from noise."""

import bisect
import functools
import itertools
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from miles.tracking.scores import BASELINE, EVAL

_READ = re.compile(
    r"reward/(?!variance).*|rollout/(response_length|truncated|entropy|ended/.*)|train/(entropy|loss|teacher_kl)"
    r"|eval/[^/]+/(reward|reward_stderr|samples|loss)"
)
_NARROWEST, _WIDEST = 5, 50  # A window's steps.
_FEWEST_GROUPS = 16  # In a window.
_OPENING = 3  # Steps that stand for the start, where a whole window would hide a quick change.
_ROUNDING = 1e-9


@dataclass
class Curve:
    """One metric's finite values, and the step of each."""

    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)

    def within(self, steps: range) -> list[float]:
        return self.values[bisect.bisect_left(self.steps, steps.start) : bisect.bisect_left(self.steps, steps.stop)]

    def covers(self, *windows: range) -> bool:
        """A metric is missing where an older version made the steps, or where it was not finite."""
        return all(2 * len(self.within(each)) > len(each) for each in windows)

    def mean(self, steps: range) -> float:
        """NaN where the metric is missing, so that no comparison with it holds."""
        return statistics.fmean(self.within(steps)) if self.covers(steps) else math.nan

    def at(self, step: int) -> float | None:
        return next(iter(self.within(range(step, step + 1))), None)

    @functools.cached_property
    def noise(self) -> float:
        """The standard deviation of one step's value, from its neighbours, so that a trend does not count."""
        differences = [b - a for a, b in itertools.pairwise(self.values)]
        return math.hypot(*differences) / math.sqrt(2 * max(1, len(differences)))

    def rise(self, before: range, after: range) -> float:
        """From one window's mean to another's, in standard errors."""
        if not abs(gain := self.mean(after) - self.mean(before)) > _ROUNDING:
            return 0.0
        return gain / (self.noise * math.sqrt(1 / len(self.within(before)) + 1 / len(self.within(after))))


class History:
    """A run's curves since its last change, and the windows of steps that are compared.

    A window is a quarter of the steps, within bounds. `first`, `previous` and `recent` are the first and the last two.
    """

    def __init__(self, records: Iterable[Mapping[str, Any]], settings: Mapping[str, Any], changed_at: int) -> None:
        self.settings, self._curves, last = settings, defaultdict[str, Curve](Curve), changed_at
        for record in (record for record in records if record["step"] >= changed_at):
            last = record["step"]
            for name, value in (_start_of(record, changed_at) if last == changed_at else record).items():
                if _READ.fullmatch(name) and isinstance(value, int | float) and math.isfinite(value):
                    self._curves[name].steps.append(last)
                    self._curves[name].values.append(value)
        self.steps = steps = range(changed_at + 1, last + 1)
        self.groups_per_step = self.number("rollout.prompts_per_step", 1)
        width = max(_NARROWEST, math.ceil(_FEWEST_GROUPS / self.groups_per_step), min(_WIDEST, len(steps) // 4))
        self.is_long_enough = len(steps) >= 2 * width
        self.opening, self.first = steps[:_OPENING], steps[:width]
        self.previous, self.recent = steps[-2 * width : -width], steps[-width:]
        self.windows = [steps[stop - width : stop] for stop in range(len(steps), width - 1, -width)]

    def __getitem__(self, name: str) -> Curve:
        return self._curves.get(name) or Curve()

    @property
    def parts(self) -> list[str]:
        return [name.removeprefix("reward/part/") for name in self._curves if name.startswith("reward/part/")]

    def commonest_cut(self, steps: range) -> str:
        """The commonest way in which episodes ended early. Single turns can only run out of tokens."""
        shares = {
            name.rpartition("/")[2]: sum(x.within(steps)) for name, x in self._curves.items() if "/ended/" in name
        }
        cuts = {name: share for name, share in shares.items() if share and name not in ("finished", "failed")}
        return max(cuts, key=cuts.__getitem__, default="length")

    def sets(self, figure: str) -> list[str]:
        """The evaluation sets that have this figure."""
        return [found[1] for name in self._curves if (found := re.fullmatch(f"{EVAL}/([^/]+)/{figure}", name))]

    def number(self, key: str, default: float) -> float:
        """A value that came from the environment is saved as its reference."""
        return value if isinstance(value := self.settings.get(key), int | float) else default

    def named(self, key: str) -> str:
        return key if (value := self.settings.get(key)) is None else f"{key} (now {value})"


def span(steps: range) -> str:
    return f"steps {steps[0]} to {steps[-1]}"


def _start_of(record: Mapping[str, Any], changed_at: int) -> dict[str, Any]:
    """Of the step of a change, only the baseline belongs to what follows."""
    kind = BASELINE if changed_at else EVAL
    return {EVAL + name.removeprefix(kind): value for name, value in record.items() if name.startswith(f"{kind}/")}
