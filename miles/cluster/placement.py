"""Which devices the trainer and each engine get: a pure function of the config and the nodes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from miles.config.schema import PlacementConfig
from miles.devices.host import Host
from miles.errors import ConfigError


@dataclass(frozen=True)
class Node:
    """One machine of a cluster.

    `devices` is None for the CPU of a single machine, which has as many logical devices as a job asks for.
    `pooled` is how many of the node's devices are in the job's pool.
    """

    id: str
    address: str
    host: Host
    devices: int | None
    pooled: int = 0


@dataclass(frozen=True, order=True)
class Device:
    """One of a job's devices: the `index`-th, in physical order, of those that it holds on node number `node`."""

    node: int
    index: int


@dataclass(frozen=True)
class Placement:
    """The devices of the trainer's ranks and of each engine, and the nodes that they are on."""

    nodes: tuple[Node, ...]
    trainer: tuple[Device, ...]
    engines: tuple[tuple[Device, ...], ...]

    @property
    def devices(self) -> list[Device]:
        return sorted({*self.trainer, *itertools.chain(*self.engines)})

    @property
    def engine_tp(self) -> int:
        return len(self.engines[0]) if self.engines else 1

    def is_shared(self, engine: int) -> bool:
        """Whether an engine sleeps while the trainer trains."""
        return not set(self.engines[engine]).isdisjoint(self.trainer)


def plan_placement(
    placement: PlacementConfig, engine_tp: int, trainer_unit: int, nodes: Sequence[Node], *, has_engines: bool = True
) -> Placement:
    """`trainer_unit` is the fewest devices that the trainer's parallelism takes, and 0 for a job with no trainer."""
    available = None if nodes[0].devices is None else sum(node.devices or 0 for node in nodes)
    if not has_engines:
        trainer, rollout = placement.trainer_devices or _most(available, trainer_unit), 0
    elif not trainer_unit:
        trainer, rollout = 0, placement.rollout_devices or _most(available, engine_tp)
    else:
        trainer, rollout = _counts(placement, engine_tp, trainer_unit, available)
        if problems := list(_count_problems(placement.mode, trainer, rollout, engine_tp)):
            raise ConfigError(*problems)
    apart = placement.mode == "split" or not has_engines
    needed = trainer + rollout if apart else rollout
    pooled = sum(node.pooled for node in nodes)
    limit = pooled or available
    if limit is not None and needed > limit:
        supply = f"the pool has pool.devices={pooled}" if pooled else f"there are {available}"
        raise ConfigError(
            f"placement.mode={placement.mode} with {trainer} trainer and {rollout} rollout devices needs {needed}, "
            f"and {supply}. Lower placement.trainer_devices, placement.rollout_devices, engine.tp or "
            f"the trainer's parallel sizes{', or use placement.mode=colocate' if apart else ''}."
        )
    free = [
        [Device(n, i) for i in range(needed if node.devices is None else node.devices)] for n, node in enumerate(nodes)
    ]
    own = _take(free, trainer) if apart else ()
    engines = tuple(_take_engine(free, engine_tp) for _ in range(rollout // engine_tp))
    return Placement(tuple(nodes), own if apart else tuple(itertools.chain(*engines))[:trainer], engines)


def _most(available: int | None, unit: int) -> int:
    """The most devices that are a multiple of `unit`. On one CPU, more would only divide the same cores."""
    return unit if available is None else max(unit, available // unit * unit)


def _counts(placement: PlacementConfig, engine_tp: int, unit: int, available: int | None) -> tuple[int, int]:
    trainer, rollout = placement.trainer_devices, placement.rollout_devices
    both = math.lcm(unit, engine_tp)
    if placement.mode == "colocate":
        count = trainer or rollout or _most(available, both)
        return trainer or count, rollout or count
    if placement.mode == "overlap":
        if available is None:
            trainer = trainer or both
            return trainer, rollout or trainer + engine_tp
        rollout = rollout or _most(available, engine_tp)
        return trainer or _most(rollout // 2, both), rollout
    if available is None:
        return trainer or unit, rollout or engine_tp
    trainer = trainer or _most(available - rollout if rollout else available // 2, unit)
    return trainer, rollout or _most(available - trainer, engine_tp)


def _count_problems(mode: str, trainer: int, rollout: int, engine_tp: int) -> list[str]:
    problems = []
    if rollout % engine_tp:
        problems.append(
            f"engine.tp={engine_tp} does not divide {rollout} rollout devices. Change placement.rollout_devices."
        )
    if mode == "colocate" and trainer != rollout:
        problems.append(
            f"placement.mode=colocate shares every device, but placement.trainer_devices={trainer} and "
            f"placement.rollout_devices={rollout} differ. Set only one, or use overlap or split."
        )
    if mode == "overlap" and (trainer % engine_tp or trainer >= rollout):
        problems.append(
            "placement.mode=overlap gives the trainer the devices of some whole engines. Make "
            "placement.trainer_devices "
            f"({trainer}) a multiple of engine.tp ({engine_tp}) below placement.rollout_devices "
            f"({rollout}), or use colocate."
        )
    return problems


def _take(free: list[list[Device]], count: int) -> tuple[Device, ...]:
    taken = tuple(itertools.islice(itertools.chain(*free), count))
    for device in taken:
        free[device.node].remove(device)
    return taken


def _take_engine(free: list[list[Device]], tp: int) -> tuple[Device, ...]:
    """On one node if any node is large enough. Otherwise in equal parts on the fewest nodes, as SGLang requires."""
    largest = max((devices[-1].index + 1 for devices in free if devices), default=0)
    for parts in (n for n in range(1, len(free) + 1) if tp % n == 0 and (n == 1 or tp > largest)):
        roomy = [devices for devices in free if len(devices) >= tp // parts][:parts]
        if len(roomy) == parts:
            return tuple(devices.pop(0) for devices in roomy for _ in range(tp // parts))
    raise ConfigError(
        f"An engine with engine.tp={tp} does not fit the devices left on the nodes ({[len(d) for d in free]}). "
        "Lower engine.tp or placement.rollout_devices, or give the trainer whole nodes."
    )
