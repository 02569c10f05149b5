"""Where in a pool a job's workers live: a pure function of the job's layout and its neighbours'."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from miles.cluster.placement import Device


@dataclass(frozen=True)
class Assignment:
    """A job's place in a pool.

    `nodes[n]` is the pool's node for the job's node `n`, and `devices` maps the job's devices to the pool's.
    """

    nodes: list[int]
    devices: dict[Device, Device]
    trainer: list[Device]  # The pool's.


def find_assignment(
    sizes: Sequence[int],
    assigned: Sequence[Assignment],
    limit: int,
    devices: Sequence[Device],
    trainer: Sequence[Device],
) -> Assignment | None:
    """The devices with the fewest jobs, and for the trainer those with the fewest trainers. None if there is no room.

    `sizes` are the pool's devices on each node. What shares a node in the job's own layout shares one here.
    """
    jobs = Counter(device for assignment in assigned for device in assignment.devices.values())
    trainers = Counter(device for assignment in assigned for device in assignment.trainer)
    room = {n: [d for i in range(size) if jobs[d := Device(n, i)] < limit] for n, size in enumerate(sizes)}
    parts = {node: list(own) for node, own in itertools.groupby(sorted(devices), lambda device: device.node)}
    training, nodes, mapping = set(trainer), dict[int, int](), dict[Device, Device]()

    def crowding(some: Sequence[Device]) -> tuple[int, int]:
        return sum(jobs[device] for device in some), sum(trainers[device] for device in some)

    def take(free: list[Device], count: int) -> list[Device]:
        """Neighbouring devices where that costs nothing, as they have the fastest links."""
        blocks = [free[start : start + count] for start in range(0, len(free) - count + 1, count or 1)]
        least_crowded = sorted(free, key=lambda device: crowding([device]))[:count]
        return min([*blocks, sorted(least_crowded)], key=crowding)

    @functools.cache
    def offer(node: int, count: int) -> tuple[tuple[int, int], list[Device]]:
        return crowding(best := take(room[node], count)), best

    largest_first = sorted(parts.items(), key=lambda each: (-len(each[1]), -len(training.intersection(each[1]))))
    for own, part in largest_first:
        if not (fitting := [node for node, free in room.items() if len(free) >= len(part)]):
            return None
        nodes[own] = node = min(fitting, key=lambda node: offer(node, len(part))[0])
        chosen = offer(node, len(part))[1]
        del room[node]
        theirs = take(chosen, len(training.intersection(part)))
        ranks_first = sorted(part, key=lambda device: device not in training)
        mapping |= dict(zip(ranks_first, theirs + [device for device in chosen if device not in theirs], strict=True))
    unused = iter(room)
    order = [nodes[own] if own in nodes else next(unused) for own in range(len(sizes))]
    return Assignment(order, mapping, [mapping[device] for device in trainer])
