"""The process that makes a run's items, on all cores. It answers each line of JSON with another."""

import itertools
import json
import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor, wait
from typing import Any

from miles.environments.gym.items import dataset_of, draw, draw_count, known_answer, score_of
from miles.environments.gym.task import Task, is_held_out, question_digest
from miles.rewards.worker import die_with_driver

_MOST_WORKERS = 16
_PATIENCE = 1000  # After so many draws with no new question, the task is taken to have no more.

Made = tuple[str, str | None]  # A question and a right answer.


def main() -> None:
    """Takes a lifeline as a file descriptor. If a worker `is_stuck`, it says so and waits to be killed."""
    die_with_driver(int(sys.argv[1]))
    workers = min(_MOST_WORKERS, len(os.sched_getaffinity(0)))
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Some tasks print.
    for line in sys.stdin:
        task, held_out, size, timeout_s = json.loads(line)
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
            answer = _answer(pool, 4 * workers, Task(*task), held_out, size, timeout_s)
            print(json.dumps(answer), file=answers, flush=True)


def _answer(
    pool: ProcessPoolExecutor, ahead: int, task: Task, held_out: bool, size: int, timeout_s: float
) -> dict[str, Any]:
    submitted = (pool.submit(_make, task, number, held_out) for number in range(draw_count(task)))
    pending: deque[Future[Made | str]] = deque()

    def in_order() -> Iterator[Made | str]:
        pending.extend(itertools.islice(submitted, ahead))
        while pending:
            yield pending.popleft().result(timeout_s)
            pending.extend(itertools.islice(submitted, 1))

    try:
        pool.submit(_check, task).result(timeout_s)
        answer = _collect(in_order(), held_out, size)
    except TimeoutError:
        problem = f"an item took over {timeout_s:g} s to make. Make the task easier, or raise reward.timeout_s."
        return {"problem": problem, "is_stuck": True}
    except Exception as error:  # Tasks check their options with assertions.
        answer = {"problem": f"{str(error).rstrip('.') or repr(error)}. Change its options."}
    running = [each for each in pending if not each.cancel()]
    return answer | {"is_stuck": bool(wait(running, timeout_s).not_done)}


def _collect(draws: Iterator[Made | str], held_out: bool, size: int) -> dict[str, Any]:
    """The first `size` distinct questions of one side, each after its number, and why other draws failed."""
    items, failures, newest = [], [], 0
    seen: set[int] = set()
    for number, made in enumerate(draws):
        if isinstance(made, str):
            failures.append(made)
        elif (digest := question_digest(made[0])) not in seen:
            seen.add(digest)
            newest = number
            if is_held_out(made[0]) == held_out:
                items.append((number, *made))
        if len(items) == size or number - newest >= _PATIENCE:
            break
    return {"items": items, "failed": len(failures), "cause": failures[0] if failures else None}


def _check(task: Task) -> None:
    dataset_of(task)


def _make(task: Task, number: int, held_out: bool) -> Made | str:
    """Text says why there is no item."""
    try:
        item = draw(task, number)
    except Exception as error:
        return f"the task raised {error!r:.200}"
    question, answer = item["question"], known_answer(task, item)
    if answer is None or is_held_out(question) != held_out or score_of(task, item, answer) == 1:
        return question, answer
    return (question, None) if item["answer"] is None else "the task's scorer rejects its own answer"
