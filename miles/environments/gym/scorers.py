"""Calls a task's own scorer, so that it runs no answer as Python and pays for no known cheat."""

import ast
import contextlib
import math
import re
import sys
from collections.abc import Callable
from fractions import Fraction
from typing import Any
from unittest.mock import patch

import sympy  # type: ignore[import-untyped]
from reasoning_gym.dataset import ProceduralDataset

from miles.environments.gym.formulas import read_arithmetic, read_formula

Item = dict[str, Any]  # Its `question`, `answer` and `metadata`.

# How a scorer would run the answer.
_BY_EVAL = ("binary_matrix", "n_queens", "spiral_matrix", "string_insertion")
_BY_IMPORTED_PARSER = ("countdown", "puzzle24")
_BY_SYMPYS_PARSER = ("intermediate_integration", "polynomial_multiplication", "simple_integration")

# As the default scorer does, these pay for any text that contains the answer: 0.5 for 15 or -5, where 5 is right.
_PAY_FOR_CONTAINING = ("chain_sum", "manipulate_matrix", "products", "tsumego")


def _makes_24(answer: str, item: Item) -> bool:
    numbers = sorted(map(int, re.findall(r"\d+", answer)))
    return numbers == sorted(item["metadata"]["numbers"]) and read_formula(answer) == 24


# What an answer must also meet, where the scorer gives wrong ones a full score. Each comment says which.
_CONDITIONS: dict[str, Callable[[str, Item], bool]] = {
    # Any answer that the right one begins with, such as 0.
    "coin_flip": lambda answer, item: abs(Fraction(answer.replace(",", "")) - Fraction(item["answer"])) <= 1e-4,
    # NaN.
    "complex_arithmetic": lambda answer, _: "nan" not in answer.lower(),
    "number_sorting": lambda answer, _: "nan" not in answer.lower(),
    # Any text.
    "game_of_life_halting": lambda answer, item: answer.lower() == item["answer"].lower(),
    # The right number with a minus sign.
    "gsm_symbolic": lambda answer, _: not re.match(r"\D*-\d", answer),
    # Any four numbers that make 24, or up to 25.
    "puzzle24": _makes_24,
}


def score(name: str, dataset: ProceduralDataset, item: Item, answer: str) -> float:
    """From 0 to 1."""
    with _without_eval(name, dataset):
        try:
            if name in _CONDITIONS and not _CONDITIONS[name](answer, item):
                return 0.0
            value = float(dataset.score_answer(answer, item))
        except Exception:  # Several raise on an answer that they cannot read.
            return 0.0
    if value >= 1 or math.isclose(value, 1, rel_tol=1e-12):  # Some add up fractions.
        return 1.0
    is_default = type(dataset).score_answer is ProceduralDataset.score_answer
    return value if value > 0 and not (is_default or name in _PAY_FOR_CONTAINING) else 0.0


def _without_eval(name: str, dataset: ProceduralDataset) -> contextlib.AbstractContextManager[Any]:
    module = sys.modules[type(dataset).__module__]
    if name in _BY_EVAL:
        return patch.object(module, "eval", ast.literal_eval, create=True)
    if name in _BY_IMPORTED_PARSER:
        return patch.object(module, "parse_expr", read_arithmetic)
    if name in _BY_SYMPYS_PARSER:
        return patch.object(sympy, "parse_expr", read_formula)
    return contextlib.nullcontext()
