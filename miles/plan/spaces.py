"""The memory that is left for models and caches, once the workers' processes have theirs. Pure functions."""

import collections
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from miles.cluster.placement import Device, Placement
from miles.devices.engine_options import PREFILL_TOKENS
from miles.plan.assumed import Assumed
from miles.trainer import Layout

_GIB = 1 << 30


@dataclass(frozen=True)
class Space:
    """Memory that workers compete for: a GPU's, or on a CPU the whole node's."""

    free: float
    ranks: int
    shared: int  # Engine ranks that can make way for the trainer.
    apart: int
    reserve: float  # What an engine rank takes while it generates, beyond its overhead.


def ranks_by_node(placement: Placement) -> list[int]:
    counts = collections.Counter(device.node for device in placement.trainer)
    return [counts[node] for node in range(len(placement.nodes))]


def trainer_overhead(assumed: Assumed, placement: Placement, layout: Layout) -> float:
    """A rank's process, with buffers for each group in which it has company, and each engine that it sends to."""
    ranks, replica = len(placement.trainer), layout.tp * layout.pp
    if not ranks:
        return assumed.trainer_overhead
    sizes = [ranks, ranks // replica, replica, layout.tp, layout.cp, layout.pp]
    if layout.ep > 1:
        sizes += [layout.tp * layout.ep, replica * layout.ep, ranks // (replica * layout.ep)]
    own = set(placement.trainer)
    apart = sum(own.isdisjoint(devices) for devices in placement.engines)
    groups = sum(size > 1 for size in sizes) + math.ceil(apart / ranks)
    return assumed.trainer_overhead + groups * assumed.group_overhead


def find_spaces(
    assumed: Assumed, placement: Placement, host: Sequence[int], rank_overhead: float, jobs: int
) -> set[Space]:
    """`host` is what each node keeps in host memory. So many `jobs` of a pool may have their processes on a device."""
    trainer, engines = set(placement.trainer), {each for devices in placement.engines for each in devices}
    engine_overhead = assumed.engine_overhead + assumed.group_overhead * (placement.engine_tp > 1)

    def space(devices: set[Device], total: float, reserve: float = 0) -> Space:
        ranks, serving, shared = len(devices & trainer), len(devices & engines), len(devices & trainer & engines)
        free = total - ranks * rank_overhead - serving * engine_overhead
        return Space(free, ranks, shared, serving - shared, reserve)

    if not assumed.has_own_memory:  # What is free already shows the other jobs.
        by_node = itertools.groupby(placement.devices, lambda device: device.node)
        return {space(set(own), placement.nodes[node].host.free_bytes - host[node]) for node, own in by_node}
    others, spaces = (jobs - 1) * (assumed.trainer_overhead + assumed.engine_overhead), set()
    for device in placement.devices:
        total = placement.nodes[device.node].host.device_bytes
        reserve = _engine_reserve(total, placement.engine_tp, assumed.max_running) - engine_overhead
        spaces.add(space({device}, total - others, max(0, reserve)))
    return spaces


def _engine_reserve(device_bytes: int, tp: int, max_running: int) -> float:
    """What SGLang 0.5.23's own rule leaves beside the weights and the cache, with our options."""
    mib = 512 + 1.5 * PREFILL_TOKENS + 128 * tp + 2 * max_running
    return max(mib * 2**20, 10 * _GIB * (device_bytes > 60 * _GIB))
