"""Who gets which devices next: a pure function of the jobs' state and the time.

Devices change hands over two cycles. One revokes them, and a later one grants them, once they are confirmed free.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from miles.sharing.state import TRAINER, Hold, JobState, Priority, Unit

_LONGEST_TURN = 10  # In stays.

# Lower is taken first. Busy engines come between the last two: the richest job's first, and a job's only one last.
_Price = tuple[int, float, str]
_FREE, _LEAVING, _IDLE, _NOT_TO_BE_HAD = ((rank, 0.0, "") for rank in (0, 1, 2, 5))


@dataclass(frozen=True)
class Grant:
    """Permission for a trainer or an engine to take its devices."""

    unit: Unit
    priority: Priority
    is_protected: bool = False


@dataclass(frozen=True)
class Moves:
    """One cycle's decisions: who gets devices, and which engines must give theirs back."""

    grants: list[Grant] = field(default_factory=list)
    revokes: list[Unit] = field(default_factory=list)


def plan_moves(jobs: Sequence[JobState], now: float, patience_s: float) -> Moves:
    """Claims go by priority and then by age, but whoever has waited for `patience_s` goes before them all."""
    cycle = _Cycle(jobs, now)
    queue: list[tuple[int, float, Unit | JobState]] = []
    for job in jobs:
        for unit in job.units:
            if unit.asked is not None and unit.hold is Hold.NONE:
                is_overdue = now - unit.asked_at >= patience_s
                queue.append((-1 if is_overdue else unit.asked, unit.asked_at, unit))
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
    """The planner's working state while it decides one cycle's moves."""

    def __init__(self, jobs: Sequence[JobState], now: float) -> None:
        self.moves = Moves()
        self._jobs, self._now = {job.name: job for job in jobs}, now
        self._held = held = {unit for job in jobs for unit in job.units if unit.hold is not Hold.NONE}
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
        ready = [each for each in self._cheapest_first(job, self._prices()) if self._queued.isdisjoint(each.devices)]
        engine = (ready or asleep)[0]
        if ready:
            self._take(Grant(engine, Priority.GENERATE, is_protected=True), self._holders(engine))
        self._queued.update(engine.devices)
        self._promised.update(engine.devices)

    def share_the_rest(self) -> None:
        """One engine at a time, to the job that has the fewest for its work, or else has waited longest."""

        def rank(job: JobState) -> tuple[float, float, str]:
            since = math.inf if job.waiting_since is None else job.waiting_since
            return self._engines[job.name] / job.work, since, job.name

        heap = [rank(job) for job in self._jobs.values() if self._wants_more(job) and not self._has_idle_engine(job)]
        heapq.heapify(heap)
        prices = self._prices() if heap else {}
        options = {name: iter(self._cheapest_first(self._jobs[name], prices)) for _, _, name in heap}
        while heap:
            job = self._jobs[heapq.heappop(heap)[2]]
            if self._take_next(job, options[job.name], prices) and self._wants_more(job):
                heapq.heappush(heap, rank(job))

    def _take_next(self, job: JobState, options: Iterator[Unit], prices: dict[int, _Price]) -> bool:
        refused = set()  # Engines with the same prices have the same jobs in their way.
        for engine in options:
            price = tuple(map(prices.get, engine.devices))
            if price not in refused and self._promised.isdisjoint(engine.devices):
                if self._is_fair(job, holders := self._holders(engine)):
                    self._take(Grant(engine, Priority.GENERATE), holders)
                    return True
                refused.add(price)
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
        return [engine for engine in job.engines if engine.is_running and engine not in self._held]

    def _prices(self) -> dict[int, _Price]:
        """Of each held device, to generation."""
        prices = {}
        for job in self._jobs.values():
            engines, stay_s = self._engines[job.name], job.stay_s
            busy = (3 if engines > 1 else 4, -engines / job.work, job.name)
            for unit in filter(self._held.__contains__, job.units):
                if unit in self._leaving:
                    price = _LEAVING
                elif self._is_lendable(unit):
                    price = _IDLE
                else:
                    price = _NOT_TO_BE_HAD if self._now - unit.since < stay_s or unit.hold is Hold.FIXED else busy
                for device in unit.devices:
                    prices[device] = price
        return prices

    def _cheapest_first(self, job: JobState, prices: dict[int, _Price]) -> list[Unit]:
        """The engines that a job could wake."""
        costs = {each: max([prices.get(device, _FREE) for device in each.devices]) for each in self._asleep(job)}
        return sorted((each for each, cost in costs.items() if cost is not _NOT_TO_BE_HAD), key=costs.__getitem__)

    def _is_fair(self, job: JobState, holders: list[Unit]) -> bool:
        """A job that has an engine takes a busy one only from a job that stays at least as well off.

        One that has none takes any. But where jobs have to take turns, a turn is longer for more work.
        """
        busy = [holder for holder in holders if holder not in self._leaving and not self._is_lendable(holder)]
        has, jobs = self._engines[job.name], [holder.job for holder in busy]
        for holder in busy:
            other = self._jobs[holder.job]
            left, ratio = self._engines[other.name] - jobs.count(other.name), other.work / job.work
            if has and left * job.work < (has + 1) * other.work:
                return False
            if not left and self._now - holder.since < other.stay_s * min(ratio, _LONGEST_TURN):
                return False
        return True

    def _holders(self, unit: Unit) -> list[Unit]:
        return list(dict.fromkeys(self._owner[device] for device in unit.devices if device in self._owner))

    def _is_fixed(self, holder: Unit) -> bool:
        if holder.is_protected and holder not in self._leaving:
            return self._now - holder.since < self._jobs[holder.job].stay_s and not self._is_lendable(holder)
        return holder.hold is Hold.FIXED

    def _is_lendable(self, holder: Unit) -> bool:
        return holder.idle_since is not None and self._now - holder.idle_since >= self._jobs[holder.job].linger_s
