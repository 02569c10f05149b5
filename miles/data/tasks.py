"""Folders of Harbor tasks as prompts. What else a task holds is for the agent's runner."""

import glob
import hashlib
import os
import re
from pathlib import Path

from miles.data.files import Records
from miles.data.problems import NOT_UTF8

TASK_FIELD, PROBLEM_FIELD = "harbor_task", "harbor_problem"
_PLACES = [f"{place}task.toml" for place in ("", "*/", "*/*/", "*/*/*/", "packages/*/*/*/")]
# Benchmarks begin with such lines so that they can be found in training data. Harbor hides them from agents.
_CANARY = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*(?:\n|\Z))*", re.IGNORECASE)


def find_tasks(folder: Path) -> list[Path]:
    """The folder itself, or tasks up to three levels down. Not deeper, or a project's whole tree would be a data set.

    Harbor's cache keeps those of its registry one further, as packages/ORG/NAME/DIGEST.
    """
    found = {(folder / path).parent for pattern in _PLACES for path in glob.glob(pattern, root_dir=folder)}
    return sorted(task for task in found if found.isdisjoint(task.parents))


def folder_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        if path.is_file() and "__pycache__" not in path.parts:
            with path.open("rb") as file:
                digest.update(bytes(path.relative_to(folder)) + b"\0" + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def read_tasks(tasks: list[Path], prompt_key: str) -> Records:
    """A record holds its task's digest, by which a resume notices a changed test."""
    for number, task in enumerate(tasks, 1):
        own = {TASK_FIELD: str(task.absolute())}
        try:
            prompt = _CANARY.sub("", (task / "instruction.md").read_text("utf-8-sig")).lstrip("\n")
            own["harbor_digest"] = folder_digest(task)[:16]
            problem = None if prompt.strip() else "instruction.md is empty. Write the task in it."
        except OSError as error:
            problem = f"{os.path.relpath(error.filename, task)} cannot be read ({error.strerror}). A task needs it."
        except UnicodeDecodeError:
            problem = f"instruction.md: {NOT_UTF8}"
        # One that has no instruction is still a record, so that it is counted. No model sees its name.
        yield (
            number,
            {prompt_key: f"Task {task.name}", **own, PROBLEM_FIELD: problem} if problem else {prompt_key: prompt} | own,
        )
