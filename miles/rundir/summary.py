"""What the terminal says when a run ends."""

import logging

from miles.config.load import quoted_override
from miles.config.option import walk
from miles.config.schema import Config
from miles.files import stream_records
from miles.rundir.directory import RunDirectory
from miles.tracking.diagnosis import warn_of_findings
from miles.tracking.scores import BASELINE, Scores

log = logging.getLogger(__name__)


def summarize(directory: RunDirectory) -> None:
    """Scores are compared only within a stretch that no change interrupts."""
    warn_of_findings(directory.path)
    scores = Scores.of(directory.path)
    for number, stretch in enumerate(scores.stretches):
        for name in dict.fromkeys(name for rewards in stretch.values() for name in rewards):
            first, *_, last = [step for step, rewards in stretch.items() if name in rewards] * 2
            if first == last and number < len(scores.stretches) - 1:
                continue
            file = f"{BASELINE if number and first == last else 'step'}_{last}.jsonl"
            rewards = {sample["reward"] for sample in stream_records(directory.path / "eval" / name / file)}
            what, form = ("accuracy", ".0%") if rewards and rewards <= {0, 1, None} else ("reward", ".3f")
            figures = " -> ".join(format(stretch[step][name], form) for step in (first, last))
            since = " (after a change: see changes.jsonl)" * bool(number)
            log.info("Held-out %s (%s), step %d to %d%s: %s", what, name, first, last, since, figures)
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
