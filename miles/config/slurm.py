"""Options of a Slurm job."""

from dataclasses import dataclass


@dataclass
class SlurmConfig:
    pass
