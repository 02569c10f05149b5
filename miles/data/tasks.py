"""Folders of Harbor tasks as prompts. What else a task holds is for the agent's runner."""

import hashlib
import re
from pathlib import Path

from miles.data.files import Records
from miles.data.problems import NOT_UTF8, BadRecord

TASK_FIELD = "harbor_task"
# Benchmarks begin with such lines so that they can be found in training data. Harbor hides them from agents.
_CANARY = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*(?:\n|\Z))*", re.IGNORECASE)


def find_tasks(folder: Path) -> list[Path]:
    """The folder itself, or tasks one or two levels down. Not deeper, or a project's whole tree would be a data set."""
    levels = (sorted(path.parent for path in folder.glob(f"{'*/' * depth}task.toml")) for depth in range(3))
    return next(filter(None, levels), [])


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
        try:
            prompt = _CANARY.sub("", (task / "instruction.md").read_text("utf-8-sig")).lstrip("\n")
            own = {TASK_FIELD: str(task.absolute()), "harbor_digest": folder_digest(task)[:16]}
            yield number, {prompt_key: prompt} | own
        except OSError as error:
            yield number, BadRecord(f"{error.filename} cannot be read ({error.strerror}). A task needs it.")
        except UnicodeDecodeError:
            yield number, BadRecord(f"{task / 'instruction.md'}: {NOT_UTF8}")
