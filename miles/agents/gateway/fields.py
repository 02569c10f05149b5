"""What becomes of each field that a client sends. An API declares a table for each object, and the rest is refused.

A table maps a field's name to one of these:

- a type, `Needed(type)` or another table: the field is checked, and the API's reader honours it;
- `Only(...)`: these values ask for what happens anyway, and others are refused;
- `Overruled(why)`: the call goes on without it, and the run's log names it once;
- `INERT`: it cannot change a reply, like a cache hint or an id.
"""

import functools
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import UnionType
from typing import Any

import msgspec

from miles.chat.codec import Refusal

log = logging.getLogger(__name__)

Table = dict[str, Any]
Given = dict[str, Any]  # It has every name of its table, with None for what was not sent.


@dataclass(frozen=True)
class Needed:
    """A field that must be there."""

    type: Any


class Only:
    """A field that may have only these values."""

    def __init__(self, *values: Any) -> None:
        self.values = values


@dataclass(frozen=True)
class Overruled:
    """A field that gives way to the run."""

    why: str


INERT = object()
SAMPLING = Overruled("The run's own sampling wins, because the trainer must repeat it.")
STRICT = Overruled("The model is shown the schema, and its sampling is left free, as it is trained.")


def inert(*names: str) -> Table:
    return dict.fromkeys(names, INERT)


def read(table: Table, value: Any, where: str = "") -> Given:
    """`where` is the object's path in the request. A null is the same as no field."""
    given: Given = dict.fromkeys(table)
    for name, sent in _checked(value, dict, where or "The body").items():
        if sent is None or (rule := table.get(name)) is INERT:
            continue
        wanted = rule.type if type(rule) is Needed else rule
        if type(sent) is wanted or (type(wanted) is UnionType and type(sent) in wanted.__args__):
            given[name] = sent  # Most fields of a long history end here.
        elif name in given or sent not in ([], {}):
            given[name] = _field(wanted, name[:100], sent, where)
    for name, rule in table.items():
        if type(rule) is dict and given[name] is None:
            given[name] = _blank(rule)
        elif type(rule) is Needed and given[name] is None:
            raise Refusal(f"{where or 'The body'} has no {name}, which it needs.", param=name)
    return given


def _field(rule: Any, name: str, sent: Any, where: str) -> Any:
    path = f"{where}.{name}" if where else name
    if rule is None:
        raise Refusal(f"{path} is not supported. Leave it out.", code="unsupported_parameter", param=path)
    if isinstance(rule, Only):
        if sent not in rule.values:
            allowed = " or ".join(msgspec.json.encode(each).decode() for each in rule.values)
            raise Refusal(f"{path} can only be {allowed} here.", code="unsupported_value", param=path)
        return None
    if isinstance(rule, Overruled):
        if sent is not False:
            overrule(name, rule)
        return None
    return read(rule, sent, path) if isinstance(rule, dict) else _checked(sent, rule, path)


def read_kind(kinds: Mapping[str, Table], value: Any, where: str, default: str | None = None) -> Given:
    """For an object whose `type` chooses its table."""
    kind = _checked(value, dict, where).get("type") or default
    if not isinstance(kind, str) or kind not in kinds:
        message = f"{where} has the type {kind!r:.60}, which is not supported there. Use one of: {', '.join(kinds)}."
        raise Refusal(message, code="unsupported_value", param=where)
    return read(kinds[kind] | {"type": INERT}, value, where) | {"type": kind}


def numbered(values: list[Any] | None, where: str) -> Iterator[tuple[Any, str]]:
    """Each entry of a list, with its path."""
    return ((value, f"{where}[{number}]") for number, value in enumerate(values or ()))


@functools.cache
def overrule(name: str, rule: Overruled) -> None:
    log.warning("The agent sends `%s`, which is not applied. %s", name, rule.why)


def _blank(table: Table) -> Given:
    return {name: _blank(rule) if type(rule) is dict else None for name, rule in table.items()}


def _checked(value: Any, wanted: Any, where: str) -> Any:
    try:
        return value if type(value) is wanted else msgspec.convert(value, wanted)
    except msgspec.ValidationError as error:
        raise Refusal(f"{where} is not understood: {error}", param=where) from None
