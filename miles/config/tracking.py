"""Options of where metrics go."""

from dataclasses import dataclass


@dataclass
class TrackingConfig:
    pass
