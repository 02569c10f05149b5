"""What names an item of reasoning-gym: its task, and its number among that task's draws."""

import json
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from miles.config.entries import GYM_ITEM

DRAWS = 1_000_000  # For each seed.
_HELD_OUT_ONE_IN = 5


class Task(NamedTuple):
    """A task with its options, which are a JSON object."""

    name: str
    options: str
    seed: int


def question_digest(question: str) -> int:
    return xxh3_64_intdigest(" ".join(question.split()).encode())


def is_held_out(question: str) -> bool:
    """By its text alone, so that no option, seed or other run can move a question to the other side."""
    return question_digest(question) % _HELD_OUT_ONE_IN == 0


def as_metadata(task: Task, number: int, question: str) -> dict[str, str]:
    """Enough to draw the item again. The item itself gives the answer away, and JSON would change its types."""
    return {"gym_task": task.name, GYM_ITEM: json.dumps([task.options, task.seed, number, question_digest(question)])}


def from_metadata(metadata: dict[str, Any]) -> tuple[Task, int, int]:
    """The task, the item's number, and the digest of its question."""
    options, seed, number, digest = json.loads(metadata[GYM_ITEM])
    return Task(metadata["gym_task"], options, seed), number, digest
