"""What tells the replies of a group apart, which is all that most algorithms learn from."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Parts = Sequence[Mapping[str, float] | None]  # Of each trajectory of a group. None for one that broke the reward.

_SLOPE_RANGE = 10.0  # A length term may bend this much. A right answer makes a far steeper step.
_SMALL_GAP, _ENOUGH_REPLIES = 0.25, 4


@dataclass(frozen=True)
class Passing:
    """What counts as solving a prompt: a score of at least `threshold`, in `part` or else in the whole reward."""

    part: str | None = None
    threshold: float = 1.0


def part_scores(parts: Parts, name: str | None) -> list[float]:
    """Empty if no trajectory has the part. Otherwise one that lacks it counts as wrong."""
    found = [own.get(name) if own and name else None for own in parts]
    if not (known := [score for score in found if score is not None]):
        return []
    worst = min(0.0, *known)
    return [worst if score is None else score for score in found]


def is_varied(scores: Iterable[float]) -> bool:
    return len(set(scores)) > 1


def length_direction(rewards: Sequence[float], lengths: Sequence[int]) -> int:
    """1 if these rewards rise with length alone, -1 if they fall with it alone, and otherwise 0.

    They must be equal at equal lengths, and on one steady slope between them.
    """
    points = sorted(set(zip(lengths, rewards, strict=True)))
    if len(points) > len(set(lengths)) or not is_varied(rewards):
        return 0
    slopes = [(b - a) / (longer - shorter) for (shorter, a), (longer, b) in itertools.pairwise(points) if a != b]
    direction = 1 if slopes[0] > 0 else -1
    if len(points) == 2:  # Any two points lie on a line, and right replies are often the short ones.
        return direction * (len(rewards) >= _ENOUGH_REPLIES and max(rewards) - min(rewards) < _SMALL_GAP)
    steepness = [direction * slope for slope in slopes]
    return direction * (len(slopes) > 1 and max(steepness) <= _SLOPE_RANGE * min(steepness))


def variance_metrics(tallies: Sequence[Mapping[str, Any]], passing: Passing) -> dict[str, float]:
    """Means over groups. Those of a part are over the groups that have it."""
    found: dict[str, list[float]] = defaultdict(list)
    for each in (each for each in tallies if each["rewards"]):
        found["variance"].append(_variance(each["rewards"]))
        for name in dict.fromkeys(name for own in each["parts"] for name in own or ()):
            scores = part_scores(each["parts"], name)
            found[f"variance/{name}"].append(_variance(scores))
            found[f"varied_groups/{name}"].append(is_varied(scores))
        scores = part_scores(each["parts"], passing.part) or each["rewards"]
        is_flat, passes = not is_varied(scores), scores[0] >= passing.threshold
        found["always_solved"].append(is_flat and passes)
        found["never_solved"].append(is_flat and not passes and scores[0] <= 0)
        found["shorter_wins"].append(each.get("length_direction", 0) < 0)
        found["longer_wins"].append(each.get("length_direction", 0) > 0)
    return {f"reward/{name}": statistics.fmean(values) for name, values in found.items()}


def _variance(scores: Sequence[float]) -> float:
    """Equal scores give exactly 0, whatever their mean rounds to."""
    mean = statistics.fmean(scores)
    return statistics.fmean((score - mean) * (score - mean) for score in scores) if is_varied(scores) else 0.0
