"""Reads `gym:TASK` as records. The items come from a process of their own, whose hashes are not random."""

import contextlib
import functools
import json
import logging
import os
import signal
import subprocess
import sys
from typing import Any, NamedTuple

from miles.config.entries import GYM_PREFIX, Entry
from miles.data.files import Records
from miles.data.records import Fields
from miles.data.sources import Stream
from miles.environments.gym.audit import task_problem
from miles.environments.gym.task import Task, as_metadata
from miles.errors import ConfigError

log = logging.getLogger(__name__)

INSTRUCTION = "Give your final answer between <answer> and </answer>."
_TRAINING_SIZE, _EVALUATION_SIZE = 1000, 100
_RANGES = {"size": range(1, 100_001), "seed": range(4001)}  # NumPy's seeds end at 2**32.


class _Request(NamedTuple):
    """So many of a task's items, for training or held out."""

    task: Task
    held_out: bool
    size: int


class GymSource:
    """Gives the entries of reasoning-gym their records. Use it in a `with`: the first read starts the maker."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._maker: subprocess.Popen[str] | None = None
        self._stack = contextlib.ExitStack()
        self._made: dict[_Request, list[Any]] = {}

    def __enter__(self) -> "GymSource":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def stream(self, key: str, entry: Entry) -> Stream:
        """`eval.path` gets the held-out questions, and `data.path` the others."""
        title, name = f"{key}={entry.path}", entry.path.removeprefix(GYM_PREFIX)
        if problem := task_problem(name):
            raise ConfigError(f"{title}: {problem}")
        held_out = key == "eval.path"
        options = {"size": _EVALUATION_SIZE if held_out else _TRAINING_SIZE, "seed": 0} | entry.task_options
        for option, allowed in _RANGES.items():
            if type(value := options[option]) not in (int, float) or value not in allowed:
                raise ConfigError(
                    f"{title}: {option}={value!r} must be a whole number from {allowed[0]} to {allowed[-1]:,}."
                )
        size, seed = int(options.pop("size")), int(options.pop("seed"))
        request = _Request(Task(name, json.dumps(options, sort_keys=True), seed), held_out, size)
        return Stream(entry.path, "item", functools.partial(self._read, title, request))

    def _read(self, title: str, request: _Request, fields: Fields) -> Records:
        if request not in self._made:
            self._made[request] = self._make(title, request)
        for position, (number, question, answer) in enumerate(self._made[request], 1):
            record = as_metadata(request.task, number, question)
            if fields.has_template:
                record |= {"question": question, "prompt": _prompt(question)}
            else:
                record[fields.required[0]] = _prompt(question)
            if fields.label and answer is not None:
                record[fields.label] = f"<answer>{answer}</answer>" if fields.supervised else answer
            yield position, record

    def _make(self, title: str, request: _Request) -> list[Any]:
        log.info("Making %s items for %s", f"{request.size:,}", title)
        answer = self._ask([*request, self._timeout_s])
        if answer["is_stuck"]:
            self._stop()
        if "problem" in answer:
            raise ConfigError(f"{title}: {answer['problem']}")
        items = answer["items"]
        if not items:
            cause = answer["cause"] or "the task has too few questions to give some to each side"
            raise ConfigError(f"{title} has no items: {cause}. Change its options.")
        if answer["failed"]:
            log.warning("%s: %d draws are left out. In the first, %s.", title, answer["failed"], answer["cause"])
        if len(items) < request.size:
            log.warning("%s has only %d distinct questions with these options.", title, len(items))
        return items

    def _ask(self, request: list[Any]) -> dict[str, Any]:
        maker = self._maker = self._maker or self._start()
        assert maker.stdin and maker.stdout
        with contextlib.suppress(BrokenPipeError):
            os.write(maker.stdin.fileno(), f"{json.dumps(request)}\n".encode())
        ended = {"problem": "the process that makes its items ended. Its error is above.", "is_stuck": True}
        return json.loads(line) if (line := maker.stdout.readline()) else ended

    def _start(self) -> subprocess.Popen[str]:
        lifeline, held = os.pipe()
        self._stack.callback(os.close, held)
        paths = list(map(str, sys.path))
        code = f"import sys; sys.path[:] = {paths!r}; from miles.environments.gym.maker import main; main()"
        with os.fdopen(lifeline, "rb"):
            maker = subprocess.Popen(
                [sys.executable, "-c", code, str(lifeline)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                pass_fds=[lifeline],
                start_new_session=True,
                env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"},
            )
        self._stack.enter_context(maker)
        self._stack.callback(os.killpg, maker.pid, signal.SIGKILL)  # Until it is reaped, its id cannot be another's.
        return maker

    def _stop(self) -> None:
        self._maker = None
        self._stack.close()


def _prompt(question: str) -> str:
    """The questions do not say where the answer goes. Not every chat template, and no agent, takes a system prompt."""
    return f"{question.rstrip()}\n\n{INSTRUCTION}"
