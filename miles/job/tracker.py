"""Follows a job for those who watch it."""

import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from miles.cluster.placement import Device, Placement
from miles.errors import Interrupted
from miles.job.workers import Workers
from miles.plan.plan import Plan
from miles.rundir.directory import RunDirectory
from miles.rundir.journal import Journal, JournalListener, Record
from miles.rundir.reporters import Reporters
from miles.tracking.activity import Activity, Role
from miles.tracking.timeline import LOOP, START, STOP, Stretch, Timeline, device_track, track_name

log = logging.getLogger(__name__)


@asynccontextmanager
async def tracked(plan: Plan, directory: RunDirectory, journal: Journal, workers: Workers) -> AsyncIterator[None]:
    reporters = Reporters(plan.config.tracking, directory)
    tracker = journal.listener = Tracker(plan.placement, directory, reporters)
    workers.stopwatch.on_switch, workers.on_work = tracker.activity.set_phase, tracker.activity.set_busy
    status, patient = 1, False  # After a second Ctrl-C, nothing is waited for.
    try:
        yield
        status, patient = 0, True
    except Exception as error:
        status, patient = 0 if isinstance(error, Interrupted) else 1, True
        raise
    finally:
        tracker.stop()
        await reporters.finish(status, patient=patient)


def roles(placement: Placement) -> dict[Device, Role]:
    trainer = set(placement.trainer)
    engines = {device: engine for engine, devices in enumerate(placement.engines) for device in devices}
    return {device: Role(device in trainer, engines.get(device)) for device in placement.devices}


class Tracker(JournalListener):
    """Writes a job's timeline, and starts the processes that report on it.

    The first step that a job ends is the one that it started from: step 0, or its checkpoint's.
    """

    def __init__(self, placement: Placement, directory: RunDirectory, reporters: Reporters) -> None:
        self._devices, self._directory, self._reporters = roles(placement), directory, reporters
        self.activity = Activity(list(self._devices.values()))
        self._timeline: Timeline | None = None
        self._reopened: Record = {}
        self._ended: int | None = None

    def rewound(self, record: Record) -> None:
        self._reopened = dict(record)
        names = {device_track(d.node, d.index): track_name(d.index, role) for d, role in self._devices.items()}
        with self._writing():
            self._timeline = Timeline(self._directory.timeline, names, record["step"])

    def ended(self, record: Record) -> None:
        step = record["step"]
        if self._ended is None:
            self._reporters.start(step + 1 if step and record == self._reopened else step)
        self._write(START if self._ended is None else f"step {step}", step)
        self._ended = step

    def saving(self, record: Record) -> None:
        """So that the timeline has the checkpoint's step, even if a kill comes before the step ends."""
        if record["step"] != self._ended:
            self._write(f"step {record['step']}", record["step"], has_ended=False)

    def stop(self) -> None:
        self._write(STOP, self._reopened.get("step", 0) if self._ended is None else self._ended)

    def _write(self, name: str, step: int, *, has_ended: bool = True) -> None:
        loop, by_role = self.activity.read(restart=has_ended)
        tracks = {device_track(device.node, device.index): by_role[role] for device, role in self._devices.items()}
        if self._timeline:
            with self._writing():
                (self._timeline.add if has_ended else self._timeline.sketch)(
                    Stretch(name, step, step, {LOOP: loop} | tracks)
                )

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._timeline = None
            log.warning("%s ends here, which does not affect training: %s", self._directory.timeline, error)
