"""timeline.json, in the Trace Event format.

Line 1 opens the document, line 2 names the tracks, and each further line is a stretch of time, such as a step.
A stretch is written over the document's closing brackets together with new ones, so the file is whole after each.
"""

import contextlib
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from miles.files import partial_name
from miles.tracking.activity import Role, Slice, totals

START, STOP = "start", "stop"
STEPS, LOOP = 2, 3  # The driver's tracks.
_DRIVER, _PER_NODE = 1, 10_000
_HEAD, _TAIL = b'{"displayTimeUnit":"ms","traceEvents":[\n', b"]}\n"
_MAX_BYTES = 16 << 20


@dataclass(frozen=True)
class Stretch:
    """A part of the timeline: steps `first` to `last`.

    A job's start and stop count as part of the step that it had reached.
    """

    name: str
    first: int
    last: int
    tracks: Mapping[int, Sequence[Slice]]

    @property
    def micros(self) -> int:
        return sum(each.micros for each in self.tracks[LOOP])


class _Event(msgspec.Struct):
    """The fields of a trace event that are read back."""

    name: str
    tid: int = 0
    dur: int = 0
    cat: str = ""
    args: dict[str, Any] | None = None


def device_track(node: int, index: int) -> int:
    return (node + 1) * _PER_NODE + index + 1


def track_name(index: int, role: Role) -> str:
    workers = ["trainer"] * role.trains + [f"engine-{role.engine}"] * (role.engine is not None)
    return f"device {index} ({', '.join(workers)})"


def read_timeline(path: Path) -> tuple[dict[int, str], list[Stretch]]:
    """The names of the devices' tracks, and the stretches. A line that a crash or a writer has cut is left out."""
    lines = path.read_bytes().splitlines()[1:] if path.exists() else []
    header = _events(lines[0]) if lines else []
    names = {event.tid: event.args["name"] for event in header if event.tid > _PER_NODE and event.args}
    return names, list(_stretches(lines[1:]))


class Timeline:
    """The writer of timeline.json.

    Opening it forgets what came after `step`. Time goes on from there, without the time between the jobs.
    """

    def __init__(self, path: Path, names: Mapping[int, str], step: int, max_bytes: int = _MAX_BYTES) -> None:
        self._path, self._max_bytes = path, max_bytes
        earlier_names, stretches = read_timeline(path) if step else ({}, [])
        self._header = _header(earlier_names | dict(names))
        self._micros, lines = 0, []
        for stretch in (_until(stretch, step) for stretch in stretches if stretch.first <= step):
            lines.append(_line(stretch, self._micros))
            self._micros += stretch.micros
        self._rewrite(lines)

    def add(self, stretch: Stretch) -> None:
        self._end += self.sketch(stretch)
        self._micros += stretch.micros
        if self._end > self._max_bytes:
            self._fold()

    def sketch(self, stretch: Stretch) -> int:
        """Writes a stretch that has not ended, for the next one to replace. Returns its size."""
        line = _line(stretch, self._micros)
        with self._path.open("r+b") as file:
            file.seek(self._end)
            file.write(line + _TAIL)
            file.truncate()
        return len(line)

    def _fold(self) -> None:
        """The older half becomes totals. The last start stays apart, so that this job's steps can be told from it."""
        lines = self._path.read_bytes().splitlines(keepends=True)[2:-1]
        half = max(1, len(lines) // 2)
        old = list(_stretches(lines[:half]))
        start = max((place for place, each in enumerate(old) if each.name == START), default=len(old))
        kept = [*_summed(old[:start]), *old[start : start + 1], *_summed(old[start + 1 :])]
        begins = itertools.accumulate((each.micros for each in kept), initial=0)
        self._rewrite([*map(_line, kept, begins), *lines[half:]])

    def _rewrite(self, lines: Sequence[bytes]) -> None:
        content = b"".join([_HEAD, self._header, *lines])
        partial = partial_name(self._path)
        partial.write_bytes(content + _TAIL)
        partial.replace(self._path)
        self._end = len(content)


def _summed(stretches: Sequence[Stretch]) -> list[Stretch]:
    """A device that another layout did not have was idle then."""
    tracks = {track for stretch in stretches for track in stretch.tracks}
    summed = {
        track: totals([part for each in stretches for part in each.tracks.get(track, [Slice("idle", each.micros)])])
        for track in sorted(tracks)
    }
    return [_summary(stretches[0].first, stretches[-1].last, summed)] if stretches else []


def _summary(first: int, last: int, tracks: Mapping[int, Sequence[Slice]]) -> Stretch:
    return Stretch(f"steps {max(first, 1)} to {last}, summed", first, last, tracks)


def _until(stretch: Stretch, step: int) -> Stretch:
    """Totals that reach past a checkpoint keep the share of the steps up to it."""
    if stretch.last <= step:
        return stretch
    before = max(stretch.first - 1, 0)
    tracks: dict[int, list[Slice]] = {}
    for track, slices in stretch.tracks.items():
        tracks[track], whole, kept = [], 0, 0
        for each in slices:  # Rounds the running sum, so that tracks of one length stay so.
            whole += each.micros
            micros = whole * (step - before) // (stretch.last - before) - kept
            tracks[track].append(each._replace(micros=micros))
            kept += micros
    return _summary(stretch.first, step, tracks)


def _process(track: int) -> int:
    return track // _PER_NODE * _PER_NODE or _DRIVER


def _header(names: Mapping[int, str]) -> bytes:
    tracks = {STEPS: "steps", LOOP: "loop", **names}
    events = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": _process_name(pid)}}
        for pid in sorted(set(map(_process, tracks)))
    ]
    events += [
        {"ph": "M", "name": "thread_name", "pid": _process(track), "tid": track, "args": {"name": name}}
        for track, name in sorted(tracks.items())
    ]
    return json.dumps(events, separators=(",", ":"))[1:-1].encode() + b"\n"


def _process_name(pid: int) -> str:
    return "driver" if pid == _DRIVER else f"node {pid // _PER_NODE - 1}"


def _line(stretch: Stretch, begin: int) -> bytes:
    steps = f'"args":{{"first":{stretch.first},"last":{stretch.last}}}'
    place = f'"ph":"X","pid":{_DRIVER},"tid":{STEPS}'
    events = [f',{{"name":"{stretch.name}",{place},"ts":{begin},"dur":{stretch.micros},{steps}}}']
    for track, slices in stretch.tracks.items():
        place, at = f'"ph":"X","pid":{_process(track)},"tid":{track}', begin
        for kind, micros, is_total in slices:
            category = ',"cat":"total"' * is_total
            events.append(f',{{"name":"{kind}",{place},"ts":{at},"dur":{micros}{category}}}')
            at += micros
    return "".join(events).encode() + b"\n"


def _events(line: bytes) -> list[_Event]:
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(b"[" + line.removeprefix(b",") + b"]", type=list[_Event])
    return []


def _stretches(lines: Sequence[bytes]) -> Iterator[Stretch]:
    for events in filter(None, map(_events, lines)):
        tracks: dict[int, list[Slice]] = defaultdict(list)
        for event in events[1:]:
            tracks[event.tid].append(Slice(event.name, event.dur, bool(event.cat)))
        if events[0].args and LOOP in tracks:
            yield Stretch(events[0].name, events[0].args["first"], events[0].args["last"], tracks)
