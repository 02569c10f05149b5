"""The planner, through the allocations that the pool keeps."""

import copy
import dataclasses
import random

import pytest

from miles.sharing.allocations import Allocations
from miles.sharing.planner import Grant, Moves, check_moves, plan_moves
from miles.sharing.state import TRAINER, Hold, Priority, best_linger_s

PATIENCE_S, TICK_S, LONGEST_HOLD_S, LONGEST_SLEEP_S = 20.0, 0.5, 4.0, 1.0
SEEDS = range(25)


def allocations_of(**layouts):
    """Each job colocates engines of one device on the devices given."""
    allocations = Allocations(PATIENCE_S)
    for name, devices in layouts.items():
        allocations.add(name, devices, [[device] for device in devices])
        for index in range(len(devices)):
            allocations.release(name, index, True, 0.0)
    return allocations


def settle(allocations, now):
    """Cycles with jobs that obey at once, until nothing moves. Gives each job's engines."""
    for _ in range(10):
        moves = allocations.cycle(now)
        for unit in moves.revokes:
            allocations.release(unit.job, unit.index, True, now)
        if not moves.grants and not moves.revokes:
            return {
                name: sum(each.hold is Hold.SERVING for each in job.engines) for name, job in allocations.jobs.items()
            }
    raise AssertionError("the plan never settles")


def busy(allocations, now, **remaining):
    for name, groups in remaining.items():
        allocations.report(name, groups, groups, (), 0.1, now)


def test_what_is_left_is_shared_in_proportion_to_the_work():
    allocations = allocations_of(a=range(12), b=range(12), c=range(12))
    busy(allocations, 0, a=60, b=40, c=20)
    assert settle(allocations, 0) == {"a": 6, "b": 4, "c": 2}
    busy(allocations, 1, a=20, b=40, c=60)
    assert settle(allocations, 1) == {"a": 6, "b": 4, "c": 2}  # Their stay is not over.
    assert settle(allocations, 5) == {"a": 2, "b": 4, "c": 6}


def test_a_job_with_little_work_keeps_one_engine_and_takes_no_more_than_it_can_use():
    allocations = allocations_of(a=range(8), b=range(8))
    busy(allocations, 0, a=1000, b=1)
    assert settle(allocations, 0) == settle(allocations, 9) == {"a": 7, "b": 1}
    allocations.report("a", 1000, 2, range(2, 8), 0.1, 10)
    busy(allocations, 10, b=50)
    assert settle(allocations, 11) == {"a": 2, "b": 6}


def test_an_engine_with_no_request_is_lent_while_its_job_waits_on_tools():
    allocations = allocations_of(a=[0], b=[0])
    busy(allocations, 0, a=8)
    settle(allocations, 0)
    busy(allocations, 0.1, b=8)
    allocations.report("a", 8, 0, [0], 0.4, 0.1)
    assert settle(allocations, 0.2) == {"a": 1, "b": 0}  # A tool may be quicker than a switch.
    assert settle(allocations, 0.6) == {"a": 0, "b": 1}


def test_an_idle_engine_that_nobody_needs_stays_awake():
    allocations = allocations_of(a=[0], b=[0])
    busy(allocations, 0, a=8)
    settle(allocations, 0)
    allocations.report("a", 8, 0, [0], 0.1, 1)
    assert settle(allocations, 999) == {"a": 1, "b": 0}


def test_busy_jobs_on_one_device_take_turns():
    allocations, turns = allocations_of(a=[0], b=[0], c=[0]), []
    busy(allocations, 0, a=9, b=9, c=9)
    for now in range(12):
        turns += [name for name, engines in settle(allocations, now).items() if engines]
    assert "".join(turns) == "aabbccaabbcc"


def test_turns_are_in_proportion_to_the_work_but_end_with_the_others_patience():
    allocations = allocations_of(a=[0], b=[0])
    busy(allocations, 0, a=30, b=10)
    assert sum(settle(allocations, now)["a"] for now in range(80)) == 60
    allocations = allocations_of(a=[0], b=[0])
    allocations.report("a", 999, 999, (), 300, 0)
    busy(allocations, 0, b=1)
    assert [settle(allocations, now)["b"] for now in (0, PATIENCE_S - 1, PATIENCE_S)] == [0, 0, 1]


def test_a_job_lingers_longer_once_its_pauses_prove_too_short_to_lend():
    assert [best_linger_s(pauses, 1.0) for pauses in ([], [50] * 9, [1.5] * 9, [1.5] * 9 + [99])] == [1, 0.5, 2, 2]


def test_training_preempts_generation_and_gets_the_devices_only_once_they_are_free():
    allocations = allocations_of(a=[0, 1, 2], b=[0, 1])
    busy(allocations, 0, a=9)
    settle(allocations, 0)
    allocations.ask("b", TRAINER, Priority.TRAIN, 0.1)
    assert [unit.index for unit in allocations.cycle(0.1).revokes] == [0, 1]
    allocations.release("a", 0, True, 0.2)
    assert allocations.cycle(0.2) == Moves()
    allocations.release("a", 1, True, 0.3)
    assert allocations.cycle(0.3) == Moves([Grant(allocations.jobs["b"].trainer, Priority.TRAIN)])


def test_generation_uses_the_devices_of_a_claim_that_is_blocked_elsewhere():
    allocations = allocations_of(a=[0], b=[0, 1], c=[1], d=[1])
    for now, name in enumerate("abd"):
        allocations.ask(name, TRAINER, Priority.TRAIN, now)
    busy(allocations, 3, c=4)
    assert settle(allocations, 3)["c"] == 1 and allocations.jobs["d"].trainer.hold is Hold.NONE


def test_a_job_that_has_gone_keeps_its_devices_until_it_is_removed():
    allocations = allocations_of(a=[0], b=[0])
    busy(allocations, 0, a=1, b=1)
    settle(allocations, 0)
    allocations.withdraw("a")
    assert allocations.cycle(999) == Moves()
    allocations.remove("a")
    assert settle(allocations, 999) == {"b": 1}


def test_a_plan_that_breaks_the_rules_is_refused():
    allocations = allocations_of(a=[0], b=[0])
    busy(allocations, 0, a=1)
    settle(allocations, 0)
    a, b = jobs = list(allocations.jobs.values())
    for moves in (Moves([Grant(b.trainer, Priority.TRAIN)], a.engines), Moves([], a.engines * 2), Moves([], b.engines)):
        with pytest.raises(AssertionError):
            check_moves(jobs, moves)


class Chaos:
    """Jobs of random layouts that come, go and want things at random, and keep their own book of the devices.

    Greedy ones train back to back or never run out of requests, as would starve the others.
    """

    def __init__(self, seed, greedy=False):
        self.draw, self.greedy, self.allocations, self.now = random.Random(seed), greedy, Allocations(PATIENCE_S), 0.0
        self.devices = range(self.draw.choice([1, 2, 4, 8]))
        self.free, self.held, self.due = set(self.devices), {}, {}
        for number in range(self.draw.randint(2, 5)):
            self._add(f"job-{number}")

    def _add(self, name):
        draw, count = self.draw, len(self.devices)
        tp = draw.choice([size for size in (1, 2, 4) if size <= count])
        own = draw.sample(self.devices, tp * draw.randint(0, count // tp))
        trainer = draw.sample(self.devices, draw.randint(1, count))
        self.allocations.add(name, trainer, [own[start : start + tp] for start in range(0, len(own), tp)])
        for engine in self.allocations.jobs[name].engines:
            self.allocations.ask(name, engine.index, Priority.START, self.now)

    def cycles(self, count=300):
        """Gives the state that each cycle planned from, and its moves."""
        for _ in range(count):
            self.now += TICK_S
            self._obey()
            for job in list(self.allocations.jobs.values()):
                self._act(job)
            before = {unit: copy.copy(unit) for job in self.allocations.jobs.values() for unit in job.units}
            moves = self.allocations.cycle(self.now)
            yield before, moves
            for unit in moves.revokes:
                self.due[unit] = self.now + self.draw.uniform(0, LONGEST_SLEEP_S)
            for grant in moves.grants:
                self.free -= set(grant.unit.devices)
                self.held[grant.unit] = grant.unit.devices
                if grant.priority is not Priority.GENERATE:
                    self.due[grant.unit] = self.now + self.draw.uniform(0, LONGEST_HOLD_S)

    def _obey(self):
        for unit in [unit for unit, at in self.due.items() if at <= self.now]:
            del self.due[unit]
            if unit.index != TRAINER and unit.hold is Hold.FIXED:
                self.allocations.started(unit.job, unit.index, self.now)
            else:
                self.free.update(self.held.pop(unit))
                self.allocations.release(unit.job, unit.index, unit.index != TRAINER, self.now)

    def _act(self, job):
        draw, allocations = self.draw, self.allocations
        if job.trainer.hold is Hold.NONE and job.trainer.asked is None and draw.random() < (self.greedy or 0.05):
            allocations.ask(job.name, TRAINER, Priority.TRAIN, self.now)
        if self.greedy:
            allocations.report(job.name, draw.randint(1, 50), draw.randint(1, 9), (), 0.3, self.now)
        elif draw.random() < 0.01:
            for unit in job.units:
                self.free.update(self.held.pop(unit, ()))
                self.due.pop(unit, None)
            allocations.remove(job.name)
            self._add(job.name)
        elif draw.random() < 0.3:
            active = draw.choice([0, 1, 9])
            idle = [engine.index for engine in job.engines if not active or draw.random() < 0.2]
            allocations.report(job.name, draw.randint(0, 50), active, idle, draw.uniform(0, 0.5), self.now)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_device_has_one_owner_and_devices_are_conserved(seed):
    chaos, grants = Chaos(seed), 0
    for _, moves in chaos.cycles():
        granted = [device for grant in moves.grants for device in grant.unit.devices]
        assert len(set(granted)) == len(granted) and set(granted) <= chaos.free
        held = [device for devices in chaos.held.values() for device in devices]
        assert sorted([*held, *chaos.free]) == list(chaos.devices)
        units = [unit for job in chaos.allocations.jobs.values() for unit in job.units if unit.hold is not Hold.NONE]
        assert sorted(device for unit in units for device in unit.devices) == sorted(held + granted)
        moved = [*moves.revokes, *(grant.unit for grant in moves.grants)]
        assert len(set(moved)) == len(moved)
        grants += len(moves.grants)
    assert grants > 10


@pytest.mark.parametrize("seed", SEEDS)
def test_priorities_are_kept(seed):
    chaos = Chaos(seed)
    for before, moves in chaos.cycles():
        assert all(before[unit].hold is Hold.SERVING for unit in moves.revokes)
        claims = {unit: was for unit, was in before.items() if was.asked is not None}
        waits = [job.waiting_since for job in chaos.allocations.jobs.values() if job.waiting_since is not None]
        if any(chaos.now - since >= PATIENCE_S for since in [*waits, *(was.asked_at for was in claims.values())]):
            continue
        granted = {grant.unit for grant in moves.grants}
        for unit, was in claims.items():
            rivals = [other for other in before if other is not unit and set(other.devices) & set(unit.devices)]
            ahead = [
                other
                for other in rivals
                if other in claims and (claims[other].asked, claims[other].asked_at) <= (was.asked, was.asked_at)
            ]
            if unit in granted:
                assert all((claims[each].asked, claims[each].asked_at) == (was.asked, was.asked_at) for each in ahead)
            elif not ahead and not any(before[each].hold is Hold.FIXED or before[each].is_protected for each in rivals):
                # Only generation is in its way, and all of that is on its way out.
                assert {other.hold for other in rivals} - {Hold.NONE} == {Hold.LEAVING}


@pytest.mark.parametrize("seed", SEEDS)
def test_engines_do_not_thrash(seed):
    """A busy engine's stay is cut short only for a trainer or a start."""
    chaos = Chaos(seed)
    for before, moves in chaos.cycles():
        claimed = {device for unit, was in before.items() if was.asked is not None for device in unit.devices}
        for unit in moves.revokes:
            was, job = before[unit], chaos.allocations.jobs[unit.job]
            has_idled = was.idle_since is not None and chaos.now - was.idle_since >= job.linger_s
            assert has_idled or chaos.now - was.since >= job.stay_s or claimed & set(unit.devices)


@pytest.mark.parametrize("greed", [1.0, 0.02], ids=["always training", "always generating"])
@pytest.mark.parametrize("seed", SEEDS)
def test_no_job_starves(seed, greed):
    """Each trains, and each has an engine for a whole stay, within its patience and one turn of every other unit."""
    chaos, served = Chaos(seed, greed), {}
    jobs = list(chaos.allocations.jobs.values())
    turn_s = LONGEST_HOLD_S + LONGEST_SLEEP_S + 3 * TICK_S
    bound_s = PATIENCE_S + turn_s * sum(len(job.units) + 1 for job in jobs)
    for before, _ in chaos.cycles(int(3 * bound_s / TICK_S)):
        assert all(chaos.now - unit.asked_at <= bound_s for unit in before if unit.asked is not None)
        for job in jobs:
            stays = [chaos.now - before[each].since for each in job.engines if before[each].hold is Hold.SERVING]
            if not any(each.is_running for each in job.engines) or max(stays, default=0) >= job.stay_s:
                served[job.name] = chaos.now
            assert chaos.now - served[job.name] <= bound_s


@pytest.mark.parametrize("seed", SEEDS[:5])
def test_planning_changes_nothing_and_gives_the_same_plan_again(seed):
    chaos = Chaos(seed)
    for _ in chaos.cycles(60):
        jobs = list(chaos.allocations.jobs.values())
        state = list(map(dataclasses.asdict, jobs))
        assert plan_moves(jobs, chaos.now + 3, PATIENCE_S) == plan_moves(jobs, chaos.now + 3, PATIENCE_S)
        assert list(map(dataclasses.asdict, jobs)) == state
