"""What a call of a reward comes to: a score with its parts, or a failure."""

import math
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

# Holds "reward", and the parts to log.
Score = dict[str, float]


class RewardFailure(Exception):
    """The call gave no score. The message is for the user."""


class RewardTimeout(RewardFailure):
    """The call took longer than `reward.timeout_s`."""

    @classmethod
    def after(cls, seconds: float) -> "RewardTimeout":
        return cls(f"timed out after {seconds:g} s. Raise reward.timeout_s, or give a score with reward.on_timeout.")


def to_scores(result: Any, group_size: int | None) -> list[Score | str]:
    """For each sample its score, or why it has none. `group_size` is None for a reward of one sample."""
    if group_size is None:
        return [_to_score(result)]
    if isinstance(result, str | Mapping) or not hasattr(result, "__len__") or len(result) != group_size:
        return [
            f"returned {result!r:.80}. Return a list with a score for each of the {group_size} samples."
        ] * group_size
    return [_to_score(value) for value in result]


def _to_score(result: Any) -> Score | str:
    values = dict(result) if isinstance(result, Mapping) else {"reward": result}
    score = {str(name): number for name, value in values.items() if (number := _finite(value)) is not None}
    if "reward" not in score:
        return f'returned {result!r:.200}. Return a finite number, or a dict that has one as "reward".'
    return score


def _finite(value: Any) -> float | None:
    try:
        return float(value) if math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError):
        return None


def describe(error: BaseException) -> str:
    """The traceback from the first frame that is not this package's."""
    frames = error.__traceback__
    while frames and Path(frames.tb_frame.f_code.co_filename).parent == Path(__file__).parent:
        frames = frames.tb_next
    return "raised:\n" + "".join(traceback.format_exception(type(error), error, frames)).rstrip()
