"""Who gets which devices next: a pure function of the jobs' state and the time.

Devices change hands over two cycles. One revokes them, and a later one grants them, once they are confirmed free.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from miles.scheduler.state import TRAINER, Hold, JobState, Priority, Unit


@dataclass(frozen=True)
class Grant:
    unit: Unit
    priority: Priority
    is_protected: bool = False


@dataclass(frozen=True)
class Moves:
    grants: list[Grant] = field(default_factory=list)
    revokes: list[Unit] = field(default_factory=list)


def plan_moves(jobs: Sequence[JobState], now: float, patience_s: float) -> Moves:
    """Claims go by priority and then by age, but whoever has waited for `patience_s` goes before them all."""
    cycle = _Cycle(jobs, now)
    queue: list[tuple[int, float, Unit | JobState]] = []
    for job in jobs:
        for unit in job.units:
            if unit.asked is not None and unit.hold is Hold.NONE:
                queue.append((-1 if now - unit.asked_at >= patience_s else unit.asked, unit.asked_at, unit))
        if job.waiting_since is not None and now - job.waiting_since >= patience_s:
            queue.append((-1, job.waiting_since, job))
    for _, _, claimant in sorted(queue, key=lambda entry: entry[:2]):
        if isinstance(claimant, Unit):
            cycle.serve_claim(claimant)
        else:
            cycle.serve_starving(claimant)
    cycle.share_the_rest()
    return cycle.moves


def check_moves(jobs: Sequence[JobState], moves: Moves) -> None:
    """Raises rather than let two workers onto one device."""
    held = [unit for job in jobs for unit in job.units if unit.hold is not Hold.NONE]
    owned = [device for unit in [*held, *(grant.unit for grant in moves.grants)] for device in unit.devices]
    if len(owned) != len(set(owned)):
        raise AssertionError(f"A device would have two owners after {moves}.")
    if len(set(moves.revokes)) != len(moves.revokes):
        raise AssertionError(f"Devices would be freed twice by {moves}.")
    if any(unit.hold is not Hold.SERVING or unit.index == TRAINER for unit in moves.revokes):
        raise AssertionError(f"Something other than generation would be preempted by {moves}.")


class _Cycle:
    def __init__(self, jobs: Sequence[JobState], now: float) -> None:
        self.moves = Moves()
        self._jobs, self._now = {job.name: job for job in jobs}, now
        held = [unit for job in jobs for unit in job.units if unit.hold is not Hold.NONE]
        self._owner = {device: unit for unit in held for device in unit.devices}
        self._leaving = {unit for unit in held if unit.hold is Hold.LEAVING}
        # Each job's engines, as they will be once this cycle's moves have played out.
        self._engines = Counter(unit.job for unit in held if unit.hold is Hold.SERVING)
        self._promised: set[int] = set()
        self._queued: set[int] = set()  # An earlier claim waits for these. Generation may use them until then.

    def serve_claim(self, unit: Unit) -> None:
        assert unit.asked is not None
        holders = self._holders(unit)
        if self._queued.isdisjoint(unit.devices) and not any(map(self._is_fixed, holders)):
            self._take(Grant(unit, unit.asked), holders)
        self._queued.update(unit.devices)

    def serve_starving(self, job: JobState) -> None:
        """One engine, which not even training preempts during its stay."""
        if self._engines[job.name] or not (asleep := self._asleep(job)):
            return
        ready = (each for each in self._easiest_first(job) if self._queued.isdisjoint(each[0].devices))
        engine, holders = next((each for each in ready if self._may_take(job, each[1])), (asleep[0], None))
        if holders is not None:
            self._take(Grant(engine, Priority.GENERATE, is_protected=True), holders)
        self._queued.update(engine.devices)
        self._promised.update(engine.devices)

    def share_the_rest(self) -> None:
        """One engine at a time, to the job that has the fewest for its work, or else has waited longest."""

        def rank(job: JobState) -> tuple[float, float, str]:
            since = math.inf if job.waiting_since is None else job.waiting_since
            return self._engines[job.name] / job.work, since, job.name

        heap = [rank(job) for job in self._jobs.values() if self._wants_more(job) and not self._has_idle_engine(job)]
        heapq.heapify(heap)
        options = {name: iter(self._easiest_first(self._jobs[name])) for _, _, name in heap}
        while heap:
            job = self._jobs[heapq.heappop(heap)[2]]
            if self._take_next(job, options[job.name]) and self._wants_more(job):
                heapq.heappush(heap, rank(job))

    def _take_next(self, job: JobState, options: Iterator[tuple[Unit, list[Unit]]]) -> bool:
        for engine, holders in options:
            if self._promised.isdisjoint(engine.devices) and self._may_take(job, holders):
                self._take(Grant(engine, Priority.GENERATE), holders)
                return True
        return False

    def _take(self, grant: Grant, holders: list[Unit]) -> None:
        self._promised.update(grant.unit.devices)
        self._engines[grant.unit.job] += grant.priority is Priority.GENERATE
        if not holders:
            self.moves.grants.append(grant)
        for holder in holders:
            if holder not in self._leaving:
                self._leaving.add(holder)
                self._engines[holder.job] -= 1
                self.moves.revokes.append(holder)

    def _wants_more(self, job: JobState) -> bool:
        """A group stays on one engine, so a job has no use for more engines than it has active groups."""
        return self._engines[job.name] < min(job.active, len(job.engines))

    def _has_idle_engine(self, job: JobState) -> bool:
        return any(each.idle_since is not None and each not in self._leaving for each in job.engines)

    def _asleep(self, job: JobState) -> list[Unit]:
        return [engine for engine in job.engines if engine.hold is Hold.NONE and engine.is_running]

    def _easiest_first(self, job: JobState) -> list[tuple[Unit, list[Unit]]]:
        """The engines that a job could wake, each with those in its way: none, then idle ones, then the richest's."""
        options = [(engine, self._holders(engine)) for engine in self._asleep(job)]
        return sorted(options, key=lambda option: max(map(self._cost, option[1]), default=(0, 0.0)))

    def _cost(self, holder: Unit) -> tuple[int, float]:
        if holder in self._leaving:
            return 1, 0.0
        engines = self._engines[holder.job]
        return 2 if self._is_lendable(holder) else 3 + (engines <= 1), -engines / self._jobs[holder.job].work

    def _may_take(self, job: JobState, holders: list[Unit]) -> bool:
        """For generation. A job that has an engine takes a busy one only from a job that stays at least as well off."""
        busy = [holder for holder in holders if holder not in self._leaving and not self._is_lendable(holder)]
        if any(holder.hold is Hold.FIXED or self._is_in_stay(holder) for holder in busy):
            return False
        if not (has := self._engines[job.name]):
            return True
        return all(
            (self._engines[holder.job] - sum(other.job == holder.job for other in busy)) * job.work
            >= (has + 1) * self._jobs[holder.job].work
            for holder in busy
        )

    def _holders(self, unit: Unit) -> list[Unit]:
        return list(dict.fromkeys(self._owner[device] for device in unit.devices if device in self._owner))

    def _is_fixed(self, holder: Unit) -> bool:
        if holder.is_protected and holder not in self._leaving:
            return self._is_in_stay(holder) and not self._is_lendable(holder)
        return holder.hold is Hold.FIXED

    def _is_in_stay(self, holder: Unit) -> bool:
        return self._now - holder.since < self._jobs[holder.job].stay_s

    def _is_lendable(self, holder: Unit) -> bool:
        return holder.idle_since is not None and self._now - holder.idle_since >= self._jobs[holder.job].linger_s
