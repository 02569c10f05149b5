"""Options of a Slurm job. Only `miles submit` reads them."""

from dataclasses import dataclass
from typing import Any

from miles.config.option import option


@dataclass(frozen=True)
class SlurmConfig:
    """What a job asks of Slurm."""

    nodes: int | None = option(
        None, "Nodes that `miles submit` asks for. By default, `cluster.nodes`.", at_least=1, may_change=True
    )
    gpus_per_node: int = option(0, "GPUs on each. None are asked for if `run.device=cpu`.", at_least=0, may_change=True)
    gpu: str | None = option(
        None,
        "Their kind, such as `H100` or `48GiB`, to check memory before the queue. By default, as Slurm names them.",
        may_change=True,
    )
    cpus_per_node: int | None = option(
        None, "CPUs on each. By default, the job takes whole nodes and all their memory.", at_least=1, may_change=True
    )
    time: str | None = option(
        None, 'The time limit of each start, such as "4:00:00". By default, the partition\'s.', may_change=True
    )
    save_before_s: int = option(
        600, "Seconds before the time limit at which the run saves.", at_least=1, at_most=65535, may_change=True
    )
    partition: str | None = option(None, "By default, the cluster's.", may_change=True)
    account: str | None = option(None, "The account to charge.", may_change=True)
    args: dict[str, Any] = option(
        {}, "Any option of sbatch, such as `{qos: high}`. `true` is a flag, and `false` removes one.", may_change=True
    )
    setup: list[str] = option([], "Shell lines to run first, such as `module load cuda`.", may_change=True)
    container: str | None = option(None, "An image that has miles installed, to run in.", may_change=True)
    container_runtime: str | None = option(
        None,
        "By default `apptainer` for a `.sif` file, and otherwise `pyxis`.",
        choices=["pyxis", "apptainer"],
        may_change=True,
    )
    mounts: list[str] = option(
        [], "Further folders for the container, each as `PATH` or `SOURCE:TARGET[:ro]`.", may_change=True
    )
