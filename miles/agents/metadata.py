"""The part of a row's metadata that its agent may read: never the label, under any name or at any depth."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from miles.config.entries import GYM_ITEM
from miles.config.inputs import plain_name
from miles.data.layout import ANSWER_FIELDS
from miles.data.literals import decoded

log = logging.getLogger(__name__)

FieldPath = tuple[str, ...]  # The names on the way to a value. The entries of a list share its path.

_ANSWERS = {plain_name(name) for name in (*ANSWER_FIELDS, "label", "labels", "solutions", "reward_model")}
# A Harbor task's folder holds its solution, and a reasoning-gym item can be drawn again, with its answer.
_LEADS_TO_IT = ("harbor_", GYM_ITEM)
_BY_CHANCE = 0.25  # Up to this share of the rows, a field may hold a short label by chance.
_LONG = 8  # Characters from which no field holds a label by chance.


class MetadataFilter:
    """Learns from all rows which fields repeat the label, and withholds those from every row.

    Row by row it would go wrong: an id that happens to equal a label would vanish, and so give that label away.
    """

    def __init__(self, label_key: str | None) -> None:
        steps = re.findall(r"""[^.\[\]'"]+""", label_key or "")
        self._label_path = plain_name(".".join(step for step in steps if not step.lstrip("-").isdigit()))
        self._rows: Counter[FieldPath] = Counter()
        self._repeats: Counter[FieldPath] = Counter()
        self._named: set[FieldPath] = set()

    def study(self, label: Any, metadata: dict[str, Any]) -> None:
        if labels := _texts(label):
            leaves = list(_leaves(metadata))
            self._rows.update({path for path, _ in leaves})
            self._repeats.update({path for path, text in leaves if _holds(text, labels)})

    def shown(self, label: Any, metadata: dict[str, Any]) -> dict[str, Any]:
        labels = _texts(label)
        long = [each for each in labels if len(each) >= _LONG]
        withheld = set()
        for path, text in _leaves(metadata):
            beginnings = (path[:end] for end in range(1, len(path) + 1))
            is_a_copy = self._repeats[path] > _BY_CHANCE * self._rows[path]
            if secret := next(filter(self._is_secret, beginnings), None):
                withheld.add(secret)
            elif is_a_copy or _holds(text, long if self._rows[path] else labels):
                withheld.add(path)
        if new := sorted(withheld - self._named):
            self._named.update(new)
            log.info("The agent's metadata leaves out what may give the label away: %s", ", ".join(map(".".join, new)))
        return dict(_without(metadata, withheld, ()))

    def _is_secret(self, path: FieldPath) -> bool:
        is_the_label = plain_name(".".join(path)) == self._label_path
        return is_the_label or plain_name(path[-1]) in _ANSWERS or path[0].startswith(_LEADS_TO_IT)


def _leaves(value: Any, path: FieldPath = ()) -> Iterator[tuple[FieldPath, str]]:
    """Each value as text in one spelling. A table's cell may hold a list or an object as text."""
    value = decoded(value)
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(inner, (*path, str(name)))
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _leaves(inner, path)
    elif value is not None:
        plain = int(value) if isinstance(value, float) and value.is_integer() else value
        yield path, " ".join(str(plain).casefold().split())


def _texts(label: Any) -> list[str]:
    return [text for _, text in _leaves(label) if text]


def _holds(text: str, labels: list[str]) -> bool:
    return any(each in text and re.search(rf"(?<!\w){re.escape(each)}(?!\w)", text) for each in labels)


def _without(value: Any, withheld: set[FieldPath], path: FieldPath) -> Any:
    if not any(each[: len(path)] == path for each in withheld):
        return value
    value = decoded(value)
    if isinstance(value, dict):
        paths = {name: (*path, str(name)) for name in value}
        return {name: _without(value[name], withheld, at) for name, at in paths.items() if at not in withheld}
    return [_without(each, withheld, path) for each in value] if isinstance(value, list | tuple) else value
