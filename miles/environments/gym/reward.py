"""The rewards `gym` and `gym_accuracy`. They run in the reward's workers, which draw each item again."""

import functools
from dataclasses import dataclass
from typing import Any

from miles.environments.gym.audit import VERSION, task_problem
from miles.environments.gym.task import Task, from_metadata, question_digest
from miles.rewards.answers import after_thinking
from miles.sample import Sample

_task_problem = functools.cache(task_problem)


@dataclass(frozen=True)
class _Reward:
    """Gives the task's `score`, and `accuracy`, which is whether that is 1. It pays one of the two."""

    paid: str
    digest = f"reasoning-gym {VERSION}"  # What a resume compares.

    def __call__(self, sample: Sample) -> dict[str, Any]:
        task, number, digest = from_metadata(sample.metadata)
        if problem := _task_problem(task.name):
            return {"reward": None, "error": problem}
        from miles.environments.gym.items import known_answer, score_of

        item = _drawn(task, number)
        if question_digest(item["question"]) != digest:
            return {"reward": None, "error": f"item {number} of {task.name} came out differently when drawn again"}
        reply = after_thinking(sample.response if sample.last_turn is None else sample.last_turn)
        answer = last_answer(reply)
        if answer is None and reply and reply == known_answer(task, item):
            answer = reply
        score = 0.0 if answer is None else score_of(task, item, answer)
        parts = {"score": score, "accuracy": float(score == 1)}
        return {"reward": parts[self.paid], **parts}


gym, gym_accuracy = _Reward("score"), _Reward("accuracy")


def last_answer(reply: str) -> str | None:
    """What the last whole `<answer>` block holds. The package's own pattern takes quadratic time on open tags."""
    _, opened, rest = reply.rpartition("</answer>")[0].rpartition("<answer>")
    return rest.partition("</answer>")[0].strip() if opened else None


@functools.lru_cache(maxsize=1024)
def _drawn(task: Task, number: int) -> dict[str, Any]:
    from miles.environments.gym.items import draw

    return draw(task, number)
