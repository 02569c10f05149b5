"""Which of a cluster's devices are a pool's, and what a config must be like to use one."""

import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from miles.cluster.placement import Node
from miles.config.schema import Config
from miles.errors import ConfigError

NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
# Workers run on the pool's Python, whichever job they are for.
INSTALL = f"{Path(__file__).resolve().parents[1]} in {Path(sys.prefix).resolve()}"


def pooled(nodes: Sequence[Node], devices: int | None) -> list[Node]:
    """The first `devices`, or all. A job may be put on any node, so each shows the memory of the smallest GPU."""
    if nodes[0].devices is None:
        return [replace(nodes[0], pooled=devices or 0)]
    available = sum(node.devices or 0 for node in nodes)
    if (left := devices or available) > available:
        raise ConfigError(f"pool.devices={devices}, and there are {available}. Lower it, or add nodes.")
    taken = []
    for node in nodes:
        if count := min(left, node.devices or 0):
            taken.append(replace(node, devices=count, pooled=count))
            left -= count
    least = min(node.host.device_bytes for node in taken)
    return [replace(node, host=replace(node.host, device_bytes=least)) for node in taken]


def pool_problems(config: Config) -> Iterator[str]:
    if config.pool.name is not None and not NAME.fullmatch(config.pool.name):
        yield f'pool.name="{config.pool.name}" cannot name a pool. Use up to 64 letters, digits, "_", "." and "-".'
    if config.pool.is_used and config.placement.offload == "never":
        yield "placement.offload=never would keep the devices from the pool's other jobs. Remove it."
    if config.pool.is_used and config.cluster.backend == "in_process":
        yield "cluster.backend=in_process cannot share a pool's devices. Remove it, or pool.name and pool.devices."
