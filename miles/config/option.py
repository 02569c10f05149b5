"""An option is declared once. Its checks, `--help` and the reference page come from the declaration."""

import copy
import dataclasses
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

_BOUNDS = {"at least": operator.ge, "above": operator.gt, "at most": operator.le, "below": operator.lt}


def option(
    default: Any,
    doc: str,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    choices: Sequence[str] | None = None,
    may_change: bool = False,
    secret: bool = False,
) -> Any:
    """`may_change`: a resume accepts another value. `secret`: the value is never saved or shown."""
    bounds = {k: v for k, v in zip(_BOUNDS, (at_least, above, at_most, below), strict=True) if v is not None}
    metadata = {"doc": doc, "bounds": bounds, "choices": choices, "may_change": may_change, "secret": secret}
    return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata=metadata)


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any], Any]]:
    """Every option under a config object: its dotted key, its declaration and its value."""
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            yield from walk(value, f"{prefix}{field.name}.")
        elif "doc" in field.metadata:
            yield prefix + field.name, field, value


def value_problems(config: Any) -> Iterator[tuple[str, str]]:
    """The keys whose values are outside what their declarations allow, each with its message."""
    for key, field, value in walk(config):
        if value is None:
            continue
        choices = field.metadata["choices"]
        if choices and value not in choices:
            yield key, f"{key}={value} is not known. Use one of: {', '.join(choices)}."
        for number in value if isinstance(value, list) else [value]:
            if isinstance(number, float) and not math.isfinite(number):
                yield key, f"{key}={value} must be a finite number."
                continue
            for words, bound in field.metadata["bounds"].items():
                if not _BOUNDS[words](number, bound):
                    yield key, f"{key}={value} must be {words} {bound}."
