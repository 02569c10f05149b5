"""A running pool: places the jobs that join, passes the planner's moves on, and clears up after those that go."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from miles.cluster.link import Link, Message, PoolLost
from miles.cluster.placement import Device, Node
from miles.cluster.processes import ProcessId
from miles.config.pool import PoolConfig
from miles.errors import ConfigError, MilesError
from miles.sharing.allocations import Allocations
from miles.sharing.assignment import Assignment, find_assignment
from miles.sharing.state import TRAINER, Hold, Priority, Unit

log = logging.getLogger(__name__)

_TICK_S = 0.05


@dataclass(eq=False)
class _Member:
    """A job that has joined the pool.

    `trainer` and `engines` are in the job's own numbering. `workers` are a node's id and the processes there.
    """

    link: Link
    name: str
    facts: Message
    trainer: list[Device]
    engines: list[list[Device]]
    assignment: Assignment | None = None
    term: str = ""
    silent_s: float = 0.0
    is_gone: bool = False
    progress: Message = field(default_factory=lambda: {"phase": "queued"})
    workers: dict[str, tuple[str, list[ProcessId]]] = field(default_factory=dict)

    @property
    def devices(self) -> list[Device]:
        return sorted({*self.trainer, *itertools.chain(*self.engines)})


class Scheduler:
    """A running pool's jobs, and the loop that gives them their orders.

    `lend` gives the terms on which a job uses some devices. `end_workers` returns once their memory is free.
    """

    def __init__(
        self,
        config: PoolConfig,
        nodes: Sequence[Node],
        lend: Callable[[Sequence[Device]], dict[str, Any]],
        end_workers: Callable[[Node, list[list[ProcessId]]], Awaitable[None]],
        is_alive: Callable[[Sequence[Node]], list[bool]],
    ) -> None:
        self._config, self._nodes, self._lend, self._end_workers = config, nodes, lend, end_workers
        self._is_alive = is_alive
        devices = [Device(number, index) for number, node in enumerate(nodes) for index in range(node.pooled)]
        self._numbers = {device: number for number, device in enumerate(devices)}
        self._allocations = Allocations(config.patience_s)
        self._members: dict[Link, _Member] = {}
        self._spoilt: set[Device] = set()
        self._changed = asyncio.Event()

    async def run(self) -> None:
        while True:
            began = time.monotonic()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_TICK_S):
                    await self._changed.wait()
            self._changed.clear()
            self._put_out_the_silent(min(time.monotonic() - began, 1.0))  # The pool's own stall is no job's fault.
            self._give_orders()

    def hear(self, link: Link, message: Message) -> None:
        kind, allocations, now = message["kind"], self._allocations, time.monotonic()
        if kind == "join":
            return self._join(link, message)
        member = self._members[link]
        name, member.silent_s = member.name, 0.0
        match kind:
            case "beat":
                return link.send("beat")
            case "worker":
                member.workers[message["name"]] = message["node"], message["processes"]
            case "begin":
                member.term = message["term"]
                allocations.reset(name)
            case "ask":
                allocations.ask(name, message["index"], Priority(message["priority"]), now)
            case "started":
                allocations.started(name, message["index"], now)
            case "release":
                allocations.release(name, message["index"], message["is_running"], now)
            case "report":
                member.progress = progress = message["progress"]
                remaining = max(0, progress["wanted"] - progress["completed"])
                allocations.report(name, remaining, message["active"], set(message["idle"]), message["switch_s"], now)
        self._changed.set()

    async def part(self, link: Link) -> None:
        """However a job ends, its devices stay its own until its workers' processes are seen to be gone."""
        if not (member := self._members.get(link)):
            return
        member.is_gone, member.progress = True, {"phase": "ending"}
        if member.assignment:
            self._allocations.withdraw(member.name)
            try:
                await asyncio.gather(*(self._end_workers(node, own) for node, own in self._workers_by_node(member)))
            except MilesError as error:
                return self._give_up_on_devices(member, error)
            self._allocations.remove(member.name)
        del self._members[link]
        log.info("%s has left.", member.name)
        self._assign_the_queued()
        self._changed.set()

    def status(self) -> Message:
        held = [unit for job in self._allocations.jobs.values() for unit in job.units if unit.hold is not Hold.NONE]
        holders = {device: [unit.job, _role(unit)] for unit in held for device in unit.devices}
        jobs = [{"name": member.name, **member.facts, **member.progress} for member in self._members.values()]
        devices = [
            {"node": self._nodes[device.node].host.name, "holder": holders.get(number)}
            for device, number in self._numbers.items()
        ]
        return {"name": self._config.name, "pid": os.getpid(), "jobs": jobs, "devices": devices}

    def _join(self, link: Link, message: Message) -> None:
        taken = {member.name for member in self._members.values()}
        names = (message["name"] + f"-{n}" * (n > 1) for n in itertools.count(1))
        trainer, *engines = ([Device(*each) for each in own] for own in [message["trainer"], *message["engines"]])
        member = _Member(link, next(name for name in names if name not in taken), message["facts"], trainer, engines)
        if member.devices[-1].node >= len(self._nodes) or not self._find_assignment(member, []):
            raise ConfigError(
                f"This job takes {len(member.devices)} devices, and pool {self._config.name} has {len(self._numbers)}. "
                "Ask for fewer under `placement`, or use another pool.name."
            )
        self._members[link] = member
        self._assign_the_queued()
        if not member.assignment:
            link.send("queued")

    def _find_assignment(self, member: _Member, assigned: Sequence[Assignment]) -> Assignment | None:
        sizes = [node.pooled for node in self._nodes]
        return find_assignment(sizes, assigned, self._config.jobs_per_device, member.devices, member.trainer)

    def _assign_the_queued(self) -> None:
        """In the order of arrival, so that small jobs do not keep a large one out."""
        alive = self._is_alive(self._nodes)
        self._spoilt.update(device for device in self._numbers if not alive[device.node])
        closed = [Assignment([], {device: device for device in self._spoilt}, [])] * self._config.jobs_per_device
        for member in [member for member in self._members.values() if not member.assignment and not member.is_gone]:
            if not self._find_assignment(member, closed):
                self._put_out(member, "devices that it needs are on a dead node, or cannot be freed")
                continue
            assigned = [each.assignment for each in self._members.values() if each.assignment]
            if not (assignment := self._find_assignment(member, assigned + closed)):
                return
            member.assignment, member.progress = assignment, {"phase": "starting"}
            trainer, *engines = (
                [self._numbers[assignment.devices[device]] for device in own]
                for own in [member.trainer, *member.engines]
            )
            self._allocations.add(member.name, trainer, engines)
            terms = self._lend([assignment.devices[device] for device in member.devices])
            member.link.send(
                "assigned", nodes=[dataclasses.asdict(self._nodes[n]) for n in assignment.nodes], terms=terms
            )
            log.info("%s has joined, on devices %s.", member.name, sorted({*trainer, *itertools.chain(*engines)}))

    def _give_orders(self) -> None:
        moves = self._allocations.cycle(time.monotonic())
        for member in self._members.values():
            grants = [grant for grant in moves.grants if grant.unit.job == member.name]
            orders = {
                "granted": [grant.unit.index for grant in grants if grant.priority is not Priority.GENERATE],
                "wake": [grant.unit.index for grant in grants if grant.priority is Priority.GENERATE],
                "sleep": [unit.index for unit in moves.revokes if unit.job == member.name],
            }
            if any(orders.values()):
                member.link.send("orders", term=member.term, **orders)

    def _put_out_the_silent(self, seconds: float) -> None:
        for member in self._members.values():
            member.silent_s += seconds
            is_silent = member.silent_s > self._config.timeout_s and not member.is_gone
            if is_silent and len(self._members) > 1 and self._held_by(member):
                self._put_out(member, f"it held devices and was silent for pool.timeout_s={self._config.timeout_s:g}")

    def _put_out(self, member: _Member, cause: str) -> None:
        log.warning("Putting %s out: %s.", member.name, cause)
        member.is_gone = True
        member.link.send_error(PoolLost(f"Pool {self._config.name} has put this job out: {cause}."))
        member.link.close()

    def _give_up_on_devices(self, member: _Member, error: MilesError) -> None:
        """They stay the dead job's. Whoever needs them would wait for ever."""
        member.progress = {"phase": "stuck"}
        held = self._held_by(member)
        lost = {device for device, number in self._numbers.items() if number in held}
        self._spoilt |= lost
        for other in self._members.values():
            if other.assignment and not other.is_gone and not lost.isdisjoint(other.assignment.devices.values()):
                self._put_out(other, f"{member.name} has ended, and its devices cannot be freed. {error}".rstrip("."))
        self._assign_the_queued()

    def _held_by(self, member: _Member) -> set[int]:
        units = self._allocations.jobs[member.name].units if member.assignment else []
        return {device for unit in units if unit.hold is not Hold.NONE for device in unit.devices}

    def _workers_by_node(self, member: _Member) -> list[tuple[Node, list[list[ProcessId]]]]:
        on = {node: [own for where, own in member.workers.values() if where == node.id] for node in self._nodes}
        return [(node, own) for node, own in on.items() if own]


def _role(unit: Unit) -> str:
    if unit.index == TRAINER:
        return "trainer"
    if unit.hold is Hold.SERVING:
        return "engines" if unit.idle_since is None else "engines, idle"
    return "engines, starting" if unit.hold is Hold.FIXED else "engines, leaving"
