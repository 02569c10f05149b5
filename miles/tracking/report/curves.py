"""Each metric over the steps, thinned to what a chart can show."""

import bisect
import itertools
import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from miles.files import stream_records

MAX_POINTS = 400


@dataclass
class Series:
    """One metric's values, and the step of each. A value that was not finite, which the file has as null, is NaN."""

    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


def read_series(path: Path) -> dict[str, Series]:
    found: dict[str, Series] = defaultdict(Series)
    for record in stream_records(path):
        step = record["step"]
        for name, value in record.items():
            if value is None or isinstance(value, float | int):
                series = found[name]
                series.steps.append(step)
                series.values.append(math.nan if value is None else value)
    return dict(found)


def curve(series: Series, changed_at: Iterable[int] = ()) -> dict[str, list[Any]]:
    """A long series becomes the means of runs of steps, with their extremes, so that no spike is lost.

    Such a run is from step `first` to step `x`, and never crosses a change. `nans` counts what its mean leaves out.
    """
    steps, values = series.steps, series.values
    width = math.ceil(len(values) / MAX_POINTS)
    if width == 1:
        return {"x": list(steps), "y": list(map(short, values))}
    edges = {*range(0, len(values), width), len(values), *(bisect.bisect(steps, step) for step in changed_at)}
    spans = list(itertools.pairwise(sorted(edges)))
    buckets = [list(filter(math.isfinite, values[start:stop])) for start, stop in spans]
    return {
        "first": [steps[start] for start, _ in spans],
        "x": [steps[stop - 1] for _, stop in spans],
        "y": [short(mean(bucket)) for bucket in buckets],
        "low": [short(min(bucket, default=math.nan)) for bucket in buckets],
        "high": [short(max(bucket, default=math.nan)) for bucket in buckets],
        "nans": [stop - start - len(bucket) for (start, stop), bucket in zip(spans, buckets, strict=True)],
    }


def mean(values: Sequence[float]) -> float:
    return sum(values) / len(values) if values else math.nan


def short(value: float) -> float | None:
    """As the page has it. JSON has no NaN."""
    return float(f"{value:.6g}") if math.isfinite(value) else None
