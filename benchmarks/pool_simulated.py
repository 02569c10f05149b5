"""SIMULATED: what a pool gains at a scale that no test machine has.

    python -m benchmarks.pool_simulated

The planner, its allocations and assignments are the real ones. Engines, trainers and tools are events on a made-up
clock. Only the time of a planning cycle is measured.
"""

import collections
import heapq
import itertools
import random
import statistics
import time
from dataclasses import dataclass, field

from miles.cluster.placement import Device
from miles.config.pool import PoolConfig
from miles.devices.host import collect_garbage_rarely
from miles.sharing.allocations import Allocations
from miles.sharing.assignment import find_assignment
from miles.sharing.state import TRAINER, Priority

STEPS, NODE, GROUPS_PER_ENGINE = 5, 8, 8
SLOTS = 8  # Groups that an engine serves at full speed. Others queue on it.
TRAIN_S, SLEEP_S, WAKE_S, PREFILL_S, CYCLE_S = 30.0, 1.0, 3.0, 0.5, 0.5
TURN_SIGMA, LONGEST_TOOL_S = 0.5, 120.0
DEFAULTS = PoolConfig()


@dataclass(frozen=True)
class Episodes:
    """Each has up to `most_turns`. A turn and the tool after it take log-normal times, with these medians."""

    name: str
    most_turns: int
    turn_s: float
    tool_s: float
    tool_sigma: float


LONG_TAIL, SHORT_TOOLS = Episodes("long tail", 8, 4.0, 4.0, 1.3), Episodes("short", 30, 0.5, 3.0, 0.1)
CASES = [(LONG_TAIL, *case) for case in [(2, 64), (4, 64), (4, 256), (8, 256), (16, 1024)]] + [(SHORT_TOOLS, 2, 64)]


@dataclass(eq=False)
class Group:
    turns: list  # Seconds of generation, and then of the tool. The last entry comes first.
    engine: int | None = None
    began: float = 0.0
    ticket: object = None


@dataclass(eq=False)
class Engine:
    running: dict = field(default_factory=dict)
    queued: collections.deque = field(default_factory=collections.deque)
    ready_at: float = 0.0


class Job:
    """Sync and colocated, with one device for each engine. Its episodes depend only on its name."""

    def __init__(self, world, name, size, groups):
        self.world, self.name, self.size, self.groups = world, name, size, groups
        self.engines, self.open, self.waiting = [Engine() for _ in range(size)], {}, []
        self.loads, self.step, self.remaining = [0] * size, 0, 0

    def begin_step(self):
        self.step += 1
        draw, kind = random.Random(f"{self.name}/{self.step}"), self.world.episodes

        def turn():
            tool = min(LONGEST_TOOL_S, kind.tool_s * draw.lognormvariate(0, kind.tool_sigma))
            return [kind.turn_s * draw.lognormvariate(0, TURN_SIGMA), tool]

        self.remaining = self.groups
        for _ in range(self.remaining):
            self.route(Group([turn() for _ in range(draw.randint(1, kind.most_turns))]))

    def route(self, group):
        if not self.open:
            return self.waiting.append(group)
        if group.engine not in self.open:
            group.engine = min(self.open, key=self.loads.__getitem__)
        self.loads[group.engine] += 1
        self.open[group.engine].queued.append(group)
        self.serve(self.open[group.engine])

    def serve(self, engine):
        while engine.queued and len(engine.running) < SLOTS:
            group = engine.queued.popleft()
            self.world.working(+1 if not engine.running else 0)
            engine.running[group], group.began, group.ticket = None, self.world.now, object()
            self.world.after(group.turns[-1][0], self.end_turn, group, group.ticket)

    def leave(self, engine, group):
        group.ticket = None
        self.loads[group.engine] -= 1
        del engine.running[group]
        self.world.working(-1 if not engine.running else 0)

    def end_turn(self, group, ticket):
        if ticket is group.ticket:
            self.leave(engine := self.engines[group.engine], group)
            self.serve(engine)
            self.world.after(group.turns.pop()[1], self.end_tool, group)

    def end_tool(self, group):
        if group.turns:
            return self.route(group)
        self.remaining -= 1
        if not self.remaining:
            self.world.allocations.ask(self.name, TRAINER, Priority.TRAIN, self.world.now)

    def abort_one(self, engine):
        """It keeps what it has sampled, and pays for a prefill."""
        if engine.queued:
            self.loads[engine.queued[-1].engine] -= 1
            return engine.queued.pop()
        self.leave(engine, group := next(reversed(engine.running)))
        group.turns[-1][0] += PREFILL_S - (self.world.now - group.began)
        return group

    def wake(self, indices):
        for index in indices:
            self.engines[index].ready_at = self.world.now + WAKE_S
        self.world.after(WAKE_S, self.woken, indices)

    def woken(self, indices):
        self.open |= {index: self.engines[index] for index in indices}
        waiting, self.waiting = self.waiting, []
        for group in waiting:
            self.route(group)
        while True:
            fullest, emptiest = (pick(self.open, key=self.loads.__getitem__) for pick in (max, min))
            if self.loads[fullest] - self.loads[emptiest] < 2:
                return
            group = self.abort_one(self.open[fullest])
            group.engine = emptiest
            self.route(group)

    def sleep(self, index):
        engine = self.open.pop(index)
        for group in [self.abort_one(engine) for _ in range(self.loads[index])]:
            self.route(group)
        self.world.after(SLEEP_S, lambda: self.world.allocations.release(self.name, index, True, self.world.now))

    def train(self):
        self.world.working(self.size)
        self.world.after(TRAIN_S * self.groups / (self.size * GROUPS_PER_ENGINE), self.trained)

    def trained(self):
        self.world.working(-self.size)
        self.world.allocations.release(self.name, TRAINER, False, self.world.now)
        if self.step < STEPS:
            self.begin_step()
        else:
            self.world.allocations.remove(self.name)

    def report(self):
        active = len(self.waiting) + sum(self.loads)
        idle = {index for index in self.open if not self.loads[index]}
        self.world.allocations.report(self.name, self.remaining, active, idle, SLEEP_S + WAKE_S, self.world.now)


class World:
    """Jobs that have all started their workers, until the last has finished."""

    def __init__(self, episodes, names, groups, size, devices):
        self.episodes, self.allocations = episodes, Allocations(DEFAULTS.patience_s)
        self.jobs = {name: Job(self, name, size, groups) for name in names}
        self.now = self.worked_s = 0.0
        self.cycles_s, self.wakes = [], 0
        self._events, self._order, self._working = [], itertools.count(), 0
        layout, assignments = [Device(*divmod(number, NODE)) for number in range(size)], []
        for name, job in self.jobs.items():
            assignments.append(
                find_assignment(
                    [min(NODE, devices)] * max(1, devices // NODE),
                    assignments,
                    DEFAULTS.jobs_per_device,
                    layout,
                    layout,
                )
            )
            own = [device.node * NODE + device.index for device in assignments[-1].trainer]
            self.allocations.add(name, own, [[device] for device in own])
            for index in range(size):
                self.allocations.release(name, index, True, 0.0)
            job.begin_step()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def working(self, change):
        """Devices that train, or have a request in flight."""
        self._working += change

    def run(self):
        self.after(0, self._cycle)
        while self.allocations.jobs:
            at, _, action, arguments = heapq.heappop(self._events)
            self.worked_s += self._working * (at - self.now)
            self.now = at
            action(*arguments)
        return self

    def _cycle(self):
        for name in self.allocations.jobs:
            self.jobs[name].report()
        began = time.perf_counter()
        moves = self.allocations.cycle(self.now)
        self.cycles_s.append(time.perf_counter() - began)
        for unit in moves.revokes:
            job = self.jobs[unit.job]
            self.after(max(0.0, job.engines[unit.index].ready_at - self.now) + 1e-6, job.sleep, unit.index)
        waking = collections.defaultdict(list)
        for grant in moves.grants:
            if grant.unit.index == TRAINER:
                self.jobs[grant.unit.job].train()
            else:
                waking[grant.unit.job].append(grant.unit.index)
                self.wakes += 1
        for name, indices in waking.items():
            self.jobs[name].wake(indices)
        self.after(CYCLE_S, self._cycle)


def compare(episodes, jobs, devices, groups_per_engine=GROUPS_PER_ENGINE):
    """Against the same jobs in turn, as many at a time as fit, and all at once on equal shares of the devices."""
    names, size = [f"job-{n}" for n in range(jobs)], devices * min(jobs, DEFAULTS.jobs_per_device) // jobs
    groups, share = size * groups_per_engine, devices // jobs
    pool = World(episodes, names, groups, size, devices).run()
    alone = [World(episodes, [name], groups, size, size).run() for name in names]
    in_turn_s = sum(world.now for world in alone) * size / devices
    split_s = max((World(episodes, [name], groups, share, share).run().now for name in names if share), default=0)
    return {
        "gain": in_turn_s / pool.now,
        "over_split": split_s / pool.now,
        "idle_in_turn": 1 - sum(world.worked_s for world in alone) / (devices * in_turn_s),
        "idle": 1 - pool.worked_s / (devices * pool.now),
        "switching": pool.wakes * (SLEEP_S + WAKE_S) / (devices * pool.now),
        "mean_ms": 1000 * statistics.fmean(pool.cycles_s),
        "longest_ms": 1000 * max(pool.cycles_s),
    }


def main():
    collect_garbage_rarely()  # As the pool's process does.
    print("Simulated.\n")
    print(
        "| Tools | Jobs | Devices | Gain over turns | Over fixed shares | Idle in turn | Idle in the pool | Switching "
        "| Planning cycle, mean | Longest |\n|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|"
    )
    row = (
        "{gain:.2f}x | {over_split:.2f}x | {idle_in_turn:.0%} | {idle:.0%} | {switching:.0%} | {mean_ms:.1f} ms "
        "| {longest_ms:.1f} ms"
    )
    for episodes, jobs, devices in CASES:
        print(
            f"| {episodes.name} | {jobs} | {devices} | {row.format(**compare(episodes, jobs, devices))} |", flush=True
        )


if __name__ == "__main__":
    main()
