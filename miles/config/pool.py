"""Options of a pool of devices that jobs share."""

from dataclasses import dataclass


@dataclass
class PoolConfig:
    pass
