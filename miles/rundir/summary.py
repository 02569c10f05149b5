"""What the terminal says when a run ends."""

import logging

from miles.config.load import quoted_override
from miles.config.option import walk
from miles.config.schema import Config
from miles.rundir.comparison import comparisons
from miles.rundir.directory import RunDirectory
from miles.tracking.diagnosis import warn_of_findings
from miles.tracking.scores import Scores

log = logging.getLogger(__name__)


def summarize(directory: RunDirectory) -> None:
    warn_of_findings(directory.path)
    scores = Scores.of(directory.path)
    for line in comparisons(directory.path, scores):
        log.info("%s", line)
    steps = directory.checkpoint_steps()
    if (best := scores.best_steps(steps)) and best[-1] != steps[-1]:
        log.info("Best evaluated checkpoint: %s", directory.checkpoint(best[-1]))
    log.info("%s: %s", "Model" if directory.result.name == "hf" else "Adapter", directory.result)


def how_to_resume(directory: RunDirectory, command: str) -> str:
    if not directory.last_step:
        return "No step is saved, so this run would start over."
    return f"Resume from step {directory.last_step} with: {command}"


def resume_command(config: Config, directory: RunDirectory) -> str:
    """A secret that was typed is not saved, and has to be typed again."""
    secrets = [key for key, field, value in walk(config) if field.metadata["secret"] and value]
    typed = [f"{key}=..." for key in secrets if tuple(key.split(".")) not in config.references]
    return " ".join(["miles train", quoted_override("run.dir", str(directory.path)), *typed])
