"""What a call of a reward comes to: a score with its parts, or a failure."""

import json
import math
import socket
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from miles.stored import DepotLost


class Score(dict[str, float]):
    """Holds "reward", and the parts to log. `notes` is the text that came with them."""

    notes: Mapping[str, str] = {}


class RewardFailure(Exception):
    """The call gave no score, which leaves its sample out. The message is for the user."""

    notes: Mapping[str, str] = {}


class RewardError(RewardFailure):
    """A failure that the reply may have caused."""


class RewardTimeout(RewardError):
    """The call took longer than `reward.timeout_s`."""

    @classmethod
    def after(cls, seconds: float) -> "RewardTimeout":
        return cls(f"timed out after {seconds:g} s. If it needs longer, raise reward.timeout_s.")


class BadReply(RewardFailure):
    """A failure that the reply is known to have caused."""


Result = Score | RewardFailure


def to_results(returned: Any, group_size: int | None) -> list[Result]:
    """One for each sample. `group_size` is None for a reward of one sample."""
    if group_size is None:
        return [_to_result(returned)]
    if isinstance(returned, str | Mapping) or not hasattr(returned, "__len__") or len(returned) != group_size:
        advice = f"Return a list with a score for each of the {group_size} samples."
        return [RewardFailure(f"returned {returned!r:.80}. {advice}")] * group_size
    return [_to_result(value) for value in returned]


def _to_result(returned: Any) -> Result:
    values = dict(returned) if isinstance(returned, Mapping) else {"reward": returned}
    score = Score({str(name): number for name, value in values.items() if (number := _finite(value)) is not None})
    result: Result = score
    if "reward" not in score:
        kind = RewardFailure if values.get("reward") is None else RewardError
        result = kind(f'returned {returned!r:.200}. Return a finite number, or a dict that has one as "reward".')
    result.notes = {str(name): text for name, value in values.items() if name != "reward" and (text := _text(value))}
    return result


def _text(value: Any) -> str | None:
    """A list or a dict, such as of the tests that failed, becomes JSON."""
    if not isinstance(value, list | tuple | dict):
        return str(value) if isinstance(value, str) else None
    try:
        return json.dumps(value, ensure_ascii=False, default=str)
    except (TypeError, ValueError):  # It has a key that JSON cannot hold, or holds itself.
        return repr(value)


def _finite(value: Any) -> float | None:
    try:
        return float(value) if math.isfinite(value) else None
    except (TypeError, ValueError, OverflowError):
        return None


def raised(error: BaseException) -> RewardFailure:
    """With the traceback from the first frame that is not this package's."""
    frames = error.__traceback__
    while frames and Path(frames.tb_frame.f_code.co_filename).parent == Path(__file__).parent:
        frames = frames.tb_next
    kind = RewardFailure if _found_no_server(error) or isinstance(error, DepotLost) else RewardError
    return kind("raised:\n" + "".join(traceback.format_exception(type(error), error, frames)).rstrip())


def _found_no_server(error: BaseException | None) -> bool:
    """Then no server has seen the reply, though a cache may go on scoring others."""
    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, ConnectionRefusedError | socket.gaierror):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False
