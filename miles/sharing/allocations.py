"""A pool's record of who holds what. It does no I/O and reads no clock, so a simulation can keep it too."""

from collections.abc import Collection, Sequence

from miles.sharing.planner import Moves, check_moves, plan_moves
from miles.sharing.state import STAY_SWITCHES, TRAINER, Hold, JobState, Priority, Unit, best_linger_s


class Allocations:
    """Which job holds or wants which devices, kept from the jobs' messages and the planner's moves."""

    def __init__(self, patience_s: float) -> None:
        self.jobs: dict[str, JobState] = {}
        self._patience_s = patience_s

    def add(self, name: str, trainer: Sequence[int], engines: Sequence[Sequence[int]]) -> None:
        units = [Unit(name, index, tuple(devices)) for index, devices in enumerate(engines)]
        self.jobs[name] = JobState(name, Unit(name, TRAINER, tuple(trainer)), units)

    def remove(self, name: str) -> None:
        del self.jobs[name]

    def withdraw(self, name: str) -> None:
        """The job wants nothing more, and cannot be asked for what it holds."""
        job = self.jobs[name]
        job.active = 0
        for unit in job.units:
            unit.asked = None
            if unit.hold is not Hold.NONE:
                _change(unit, Hold.FIXED, unit.since)

    def reset(self, name: str) -> None:
        """The job's workers are gone, and it may start others."""
        job = self.jobs[name]
        self.add(name, job.trainer.devices, [engine.devices for engine in job.engines])

    def ask(self, name: str, index: int, priority: Priority, now: float) -> None:
        unit = self.jobs[name].unit(index)
        unit.asked, unit.asked_at, unit.is_running = priority, now, False
        if index == TRAINER:
            _note_pause(self.jobs[name], now)

    def started(self, name: str, index: int, now: float) -> None:
        """The engine keeps its devices, and can be preempted from now on."""
        unit = self.jobs[name].engines[index]
        unit.is_running = True
        _change(unit, Hold.SERVING, now)

    def release(self, name: str, index: int, is_running: bool, now: float) -> None:
        unit = self.jobs[name].unit(index)
        unit.is_running = is_running
        _change(unit, Hold.NONE, now)

    def report(
        self, name: str, remaining: int, active: int, idle: Collection[int], switch_s: float, now: float
    ) -> None:
        """`idle` are the engines that are awake and have no request."""
        job = self.jobs[name]
        job.remaining, job.active = remaining, active
        job.switch_s = min(switch_s, self._patience_s / STAY_SWITCHES)  # No stay outlasts the others' patience.
        _note_pause(job, now)
        job.linger_s = best_linger_s(job.pauses, job.switch_s)
        if not active:
            job.waiting_since = None
        for engine in job.engines:
            if engine.hold is not Hold.SERVING or engine.index not in idle:
                engine.idle_since = None
            elif engine.idle_since is None:
                engine.idle_since = now

    def cycle(self, now: float) -> Moves:
        """Plans, checks the plan, and enters it."""
        jobs = list(self.jobs.values())
        for job in jobs:
            _note_waiting(job, now)
        moves = plan_moves(jobs, now, self._patience_s)
        check_moves(jobs, moves)
        for unit in moves.revokes:
            _change(unit, Hold.LEAVING, now)
        for grant in moves.grants:
            generates = grant.priority is Priority.GENERATE
            _change(grant.unit, Hold.SERVING if generates else Hold.FIXED, now)
            grant.unit.asked, grant.unit.is_protected = None, grant.is_protected
        return moves


def _change(unit: Unit, hold: Hold, now: float) -> None:
    unit.hold, unit.since, unit.idle_since, unit.is_protected = hold, now, None, False


def _note_pause(job: JobState, now: float) -> None:
    if job.active or job.trainer.asked is not None or job.trainer.hold is not Hold.NONE:
        if job.paused_since is not None:
            job.pauses.append(now - job.paused_since)
        job.paused_since = None
    elif job.paused_since is None:
        job.paused_since = now


def _note_waiting(job: JobState, now: float) -> None:
    """An engine that is preempted as soon as it wakes has served nobody, so the wait ends only after a whole stay."""
    woken = [engine.since for engine in job.engines if engine.hold is Hold.SERVING]
    if not job.active or (woken and now - min(woken) >= job.stay_s):
        job.waiting_since = None
    elif not woken and job.waiting_since is None:
        job.waiting_since = now
