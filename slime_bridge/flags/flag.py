"""A flag is declared once. The parser, the report, `args` and the docs come from the declaration."""

import enum
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


class Verdict(enum.StrEnum):
    """What the bridge makes of a flag."""

    MAPPED = "mapped"
    CHECKED = "checked"  # Against the model's own config, at launch.
    NOT_NEEDED = "not needed"
    HINT = "warning"  # A performance hint that miles lacks.
    UNSUPPORTED = "unsupported"


@dataclass(frozen=True)
class Flag:
    """One of slime's flags. `kind` reads one value, and `bool` marks a switch. `key` takes the value as it is.

    With `only`, any other value is unsupported.
    """

    name: str
    kind: Callable[[str], Any]
    verdict: Verdict
    note: str
    default: Any = None
    key: str | None = None
    only: Sequence[Any] = ()
    many: bool = False
    optional: bool = False  # Scripts pass these from variables that may be empty.
    secret: bool = False

    @property
    def dest(self) -> str:
        return self.name.removeprefix("--").replace("-", "_")

    @property
    def unset(self) -> Any:
        return bool(self.default) if self.kind is bool else self.default


def number(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def count(text: str) -> int:
    if (value := int(text)) < 1:
        raise ValueError(text)
    return value


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value


KIND_NAMES: dict[Any, str] = {
    int: "a whole number",
    count: "a whole number above 0",
    number: "a finite number",
    json_object: "a JSON object",
}
