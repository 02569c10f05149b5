"""What a job keeps in the run's folder, under slurm/."""

import json
from pathlib import Path

from omegaconf import OmegaConf

from miles.config.recipe import read_recipe
from miles.errors import MilesError
from miles.files import write_text
from miles.rundir.directory import RunDirectory

MAX_IDLE_REQUEUES = 3


def open_slurm_folder(directory: RunDirectory) -> Path:
    """Marks a new folder as a run's first, or the driver would refuse it for what it holds."""
    if not directory.exists:
        with directory.owned():
            directory.note()
    slurm_folder(directory).mkdir(exist_ok=True)
    return slurm_folder(directory)


def slurm_folder(directory: RunDirectory) -> Path:
    return directory.path / "slurm"


def forget_cluster(directory: RunDirectory, address: str) -> bool:
    """The job's cluster ends with it, and `miles train RUN` must not wait for that. False until the driver saves it."""
    if not directory.config.exists() or address not in directory.config.read_text("utf-8"):
        return False
    values = read_recipe(directory.config)
    values["cluster"] |= {"address": None, "nodes": 1}
    write_text(directory.config, OmegaConf.to_yaml(values))
    return True


def check_progress(directory: RunDirectory, job: str, start: int) -> None:
    """Raises unless the job should have this start, where 0 is the first and each later one follows a requeue."""
    path, step = slurm_folder(directory) / "progress.json", max(directory.checkpoint_steps(), default=0)
    record = json.loads(path.read_bytes()) if path.exists() else {}
    if (record.get("job"), record.get("step")) != (job, step):
        record = {"job": job, "step": step, "since_start": max(1, start)}
        write_text(path, json.dumps(record) + "\n")
    if start - record["since_start"] >= MAX_IDLE_REQUEUES:
        raise MilesError(
            f"Job {job} was requeued {MAX_IDLE_REQUEUES} times without getting past step {step}, so it ends here. "
            "Raise slurm.time, or slurm.save_before_s if saves are cut short. If preemption gives no notice, "
            "lower checkpoint.every."
        )
