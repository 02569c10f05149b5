"""Each metric over the steps, thinned to what a chart can show."""

import math
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from miles.files import stream_records

MAX_POINTS = 400


@dataclass
class Series:
    """One metric's values, and the step of each."""

    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))


def read_series(path: Path) -> dict[str, Series]:
    found: dict[str, Series] = defaultdict(Series)
    for record in stream_records(path):
        step = record["step"]
        for name, value in record.items():
            if isinstance(value, float | int) and math.isfinite(value):
                series = found[name]
                series.steps.append(step)
                series.values.append(value)
    return dict(found)


def curve(series: Series) -> dict[str, list[float]]:
    """A long series becomes the means of runs of steps, with their extremes, so that no spike is lost."""
    width = math.ceil(len(series.values) / MAX_POINTS)
    if width == 1:
        return {"x": list(series.steps), "y": [_short(value) for value in series.values]}
    starts = range(0, len(series.values), width)
    buckets = [series.values[start : start + width] for start in starts]
    return {
        "x": [series.steps[start + len(bucket) - 1] for start, bucket in zip(starts, buckets, strict=True)],
        "y": [_short(sum(bucket) / len(bucket)) for bucket in buckets],
        "low": [_short(min(bucket)) for bucket in buckets],
        "high": [_short(max(bucket)) for bucket in buckets],
    }


def _short(value: float) -> float:
    return float(f"{value:.6g}")
