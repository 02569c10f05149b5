"""Which attempts of a samples file matter most, for a page that has no room for them all."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, TypedDict

import msgspec

from miles.errors import ConfigError
from miles.tracking.report.curves import mean


class _Ranked(TypedDict, total=False):
    """The fields of a sample that the choice depends on."""

    group: int
    index: int
    reward: float | None
    source: str | None


_DECODER = msgspec.json.Decoder(_Ranked)


@dataclass(eq=False)
class Attempt:
    """One trajectory in a samples file. `lines` has the number and the offset of each of its samples."""

    source: str | None
    lines: list[tuple[int, int]] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)

    @property
    def reward(self) -> float:
        return mean(self.rewards)

    def read(self, file: BinaryIO) -> list[dict[str, Any]]:
        samples = []
        for number, offset in self.lines:
            file.seek(offset)
            samples.append(_decoded(json.loads, file.readline(), file, number))
        return samples


def find_attempts(file: BinaryIO, max_bytes: int) -> tuple[list[Attempt], bool]:
    """Those in about the first `max_bytes`, and whether the file has no more."""
    attempts: dict[tuple[int, int], Attempt] = {}
    offset = 0
    for number, line in enumerate(file, 1):
        if line.endswith(b"\n") and not line.isspace():
            sample = _decoded(_ranked_fields, line, file, number)
            if (key := (sample["group"], sample["index"])) not in attempts:
                if offset > max_bytes:
                    return list(attempts.values()), False
                attempts[key] = Attempt(sample.get("source"))
            attempts[key].lines.append((number, offset))
            if sample["reward"] is not None:
                attempts[key].rewards.append(sample["reward"])
        offset += len(line)
    return list(attempts.values()), True


def by_interest(attempts: Sequence[Attempt]) -> list[Attempt]:
    """Takes turns among each source's worst, each source's best, those with no reward, and the file's first."""
    by_source: dict[str | None, list[Attempt]] = defaultdict(list)
    unscored: list[Attempt] = []
    for attempt in attempts:
        (by_source[attempt.source] if math.isfinite(attempt.reward) else unscored).append(attempt)
    rankings = [
        sorted(own, key=lambda attempt: attempt.reward, reverse=is_best_first)
        for is_best_first in (False, True)
        for own in by_source.values()
    ]
    turns = itertools.zip_longest(*rankings, unscored, attempts)
    return list(dict.fromkeys(attempt for turn in turns for attempt in turn if attempt))


def _ranked_fields(line: bytes) -> Any:
    """msgspec skips the tokens without reading them. It refuses NaN and half a surrogate pair, which json takes."""
    try:
        return _DECODER.decode(line)
    except msgspec.DecodeError:
        return json.loads(line)


def _decoded(decode: Callable[[bytes], Any], line: bytes, file: BinaryIO, number: int) -> dict[str, Any]:
    try:
        return dict(decode(line))
    except (ValueError, TypeError) as error:
        raise ConfigError(f"{file.name}, line {number} is damaged ({error}). Remove that line.") from None
