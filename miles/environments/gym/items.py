"""Draws a task's items by their number. Only the maker and the reward's workers import this, and so the package."""

import contextlib
import dataclasses
import functools
import io
import json
import random
from typing import Any

from reasoning_gym.dataset import ProceduralDataset
from reasoning_gym.factory import DATASETS, create_dataset

from miles.environments.gym.scorers import Item, score
from miles.environments.gym.task import DRAWS, Task

_KINDS: dict[type, tuple[str, tuple[type, ...]]] = {
    bool: ("true or false", (bool,)),
    int: ("a number", (int, float)),
    float: ("a number", (int, float)),
    str: ("text", (str,)),
    list: ("a list", (list,)),
    tuple: ("a list", (list,)),
}
_FEWER_DRAWS = {"acre": 5000, "word_ladder": 20_000}  # One makes them all at once, and the other allows no more.
# These have many right answers, and so no `answer`. Their metadata has one of them.
_EXAMPLES = {
    "graph_color": "possible_answer",
    "propositional_logic": "example_answer",
    "rubiks_cube": "example_correct_answer",
}


def draw_count(task: Task) -> int:
    """How many numbers have an item. It is fixed, because a data set's size changes some tasks' items."""
    return _FEWER_DRAWS.get(task.name, DRAWS)


@functools.cache
def dataset_of(task: Task) -> ProceduralDataset:
    """Item `i` is drawn from `seed + i`, so seeds are spaced out to give different items."""
    return create_dataset(task.name, seed=task.seed * DRAWS, size=draw_count(task), **_checked_options(task))


def draw(task: Task, number: int) -> Item:
    """The same in every process with PYTHONHASHSEED=0, which the tasks that iterate over sets need."""
    dataset, state = dataset_of(task), random.getstate()
    dataset.size = draw_count(task)  # word_ladder lowers it after a draw that fails.
    random.seed(task.seed * DRAWS + number)  # list_functions draws from this one too.
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return dataset[number]
    finally:
        random.setstate(state)


def known_answer(task: Task, item: Item) -> str | None:
    """An answer that comes with the item."""
    answer = item["metadata"][_EXAMPLES[task.name]] if task.name in _EXAMPLES else item["answer"]
    return None if answer is None else answer.strip() if isinstance(answer, str) else json.dumps(answer)


def score_of(task: Task, item: Item, answer: str) -> float:
    with contextlib.redirect_stdout(io.StringIO()):
        return score(task.name, dataset_of(task), item, answer)


def _checked_options(task: Task) -> dict[str, Any]:
    config = DATASETS[task.name][1]()
    defaults = {each.name: getattr(config, each.name) for each in dataclasses.fields(config)}
    options = json.loads(task.options)
    for name, value in options.items():
        if name not in defaults:
            own = [f"{key}={each!r:.60}" for key, each in defaults.items() if key not in ("seed", "size")]
            raise ValueError(f"there is no option {name}. It takes: {', '.join([*own, 'size', 'seed'])}")
        words, kinds = _KINDS.get(type(defaults[name]), ("", (type(value),)))
        if type(value) not in kinds:
            raise ValueError(f"{name}={value!r} must be {words}")
    return {name: tuple(value) if type(defaults[name]) is tuple else value for name, value in options.items()}
