"""What each device is doing, from the loop's phase and from which engines hold requests."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_SLICES_PER_STEP, _FEWEST_SLICES = 16384, 32  # Over all devices, and for one.


class Slice(NamedTuple):
    """A spell of one activity. A total is the sum of many slices, so its place on the track means nothing."""

    kind: str
    micros: int
    is_total: bool = False


@dataclass(frozen=True)
class Role:
    """What a device is used for: training, an engine, or both."""

    trains: bool
    engine: int | None


def activity(role: Role, phase: str, has_requests: bool) -> str:
    """An engine that is giving its requests back for a sync or a switch is no longer generating."""
    if phase == "sync" or (role.trains and phase in ("switch", "train")):
        return phase
    if has_requests:
        return "generate"
    return "save" if role.trains and phase == "save" else "idle"


def totals(slices: Iterable[Slice]) -> list[Slice]:
    micros: Counter[str] = Counter()
    for each in slices:
        micros[each.kind] += each.micros
    return [Slice(kind, total, True) for kind, total in micros.items()]


class _Track:
    """One row of the timeline, as it is recorded."""

    def __init__(self, kind: str, now: int, limit: int) -> None:
        self._kind, self._since, self._limit = kind, now, limit
        self._slices: list[Slice] = []

    def switch(self, kind: str, now: int) -> None:
        if kind != self._kind:
            self._slices.append(Slice(self._kind, now - self._since))
            self._kind, self._since = kind, now
            if len(self._slices) > self._limit:  # An engine that serves agents starts and stops for every call.
                self._slices = totals(self._slices)

    def until(self, now: int) -> list[Slice]:
        return [each for each in (*self._slices, Slice(self._kind, now - self._since)) if each.micros]

    def restart(self, now: int) -> None:
        self._slices, self._since = [], now


class Activity:
    """A record of what the loop and each device are doing.

    Times are whole microseconds of one clock, so every track adds up to exactly the same.
    """

    def __init__(self, roles: Sequence[Role], clock: Callable[[], int] = time.perf_counter_ns) -> None:
        self._clock, self._phase = clock, "other"
        self._busy: set[int] = set()
        now, limit = self._now(), max(_FEWEST_SLICES, _SLICES_PER_STEP // len(roles))
        self._loop = _Track(self._phase, now, _SLICES_PER_STEP)
        self._tracks = {role: _Track("idle", now, limit) for role in roles}

    def set_phase(self, phase: str) -> None:
        now, self._phase = self._now(), phase
        self._loop.switch(phase, now)
        for role, track in self._tracks.items():
            track.switch(activity(role, phase, role.engine in self._busy), now)

    def set_busy(self, engine: int, is_busy: bool) -> None:
        (self._busy.add if is_busy else self._busy.discard)(engine)
        now = self._now()
        for role in (Role(True, engine), Role(False, engine)):
            if track := self._tracks.get(role):
                track.switch(activity(role, self._phase, is_busy), now)

    def read(self, *, restart: bool) -> tuple[list[Slice], dict[Role, list[Slice]]]:
        """The loop's slices and each role's, since the last restart."""
        now = self._now()
        found = self._loop.until(now), {role: track.until(now) for role, track in self._tracks.items()}
        if restart:
            for track in (self._loop, *self._tracks.values()):
                track.restart(now)
        return found

    def _now(self) -> int:
        return self._clock() // 1000
