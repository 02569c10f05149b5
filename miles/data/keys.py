"""Finds the field that an option names, at any depth of a record."""

import functools
import re
from collections.abc import Iterable
from typing import Any

from miles.config.inputs import plain_name
from miles.data.literals import decoded
from miles.data.problems import BadRecord, quoted

_ABSENT: Any = object()
_INDEX = re.compile(r"-?[0-9]{1,9}")


def lookup(record: Any, key: str, default: Any = None) -> Any:
    """The value at a key such as `level`, `extra_info.level`, `answers.0` or `turns[-1].text`.

    Names match as `plain_name` has it, and one that holds a dot wins over a path. A list or an object on the way may be
    text, as in a table's cell. Raises `BadRecord` if a name matches two fields and neither exactly.
    """
    if type(record) is str:
        record = decoded(record)
    if type(record) is dict and key in record:
        return record[key]
    for head, rest in _cuts(key):
        value = _ABSENT
        if type(record) is dict:
            if (name := _cached_find(head, tuple(record))) is not None:
                value = record[name]
        elif type(record) is list and _INDEX.fullmatch(head) and -len(record) <= int(head) < len(record):
            value = record[int(head)]
        if rest and value is not _ABSENT:
            value = lookup(value, rest, _ABSENT)
        if value is not _ABSENT:
            return value
    return default


def find_name(wanted: str | None, names: Iterable[str]) -> str | None:
    """Which of `names` is the wanted one, as a whole."""
    if wanted is None or wanted in names:
        return wanted
    found = [name for name in names if plain_name(str(name)) == plain_name(wanted)]
    if len(found) > 1:
        raise BadRecord(f'{quoted(found)} could each be the "{wanted}" field. Rename one.')
    return found[0] if found else None


_cached_find = functools.lru_cache(maxsize=1024)(find_name)


def find_column(key: str | None, names: Iterable[str]) -> str | None:
    """Which of `names` the key is, or leads into."""
    found = (find_name(head, names) for head in heads(key))
    return next((name for name in found if name is not None), None)


def heads(key: str | None) -> list[str]:
    """The names that a key's first step could have, the longest first."""
    return [head for head, _ in _cuts(key)] if key else []


@functools.lru_cache(maxsize=1024)
def _cuts(key: str) -> list[tuple[str, str]]:
    """Each way to read a key as a name and the path below it."""
    steps = re.sub(r"""\[['"]?([^\[\]'"]+)['"]?\]""", r".\1", key).split(".")
    cuts = [(".".join(steps[:at]), ".".join(steps[at:])) for at in range(len(steps), 0, -1)]
    return list(dict.fromkeys([(key, ""), *cuts]))
