"""A flag is declared once. The parser, the report, `args` and the docs come from the declaration."""

import enum
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

LACKING = "miles lacks this way to save time or memory, and learns the same without it"
KERNEL = "it only chooses a kernel"


class Verdict(enum.StrEnum):
    """What the bridge makes of a flag, from the gravest on."""

    UNSUPPORTED = "unsupported"
    DIFFERS = "differs"  # It is accepted, and means something else than in slime.
    HINT = "ignored"  # miles lacks it, and learns the same.
    NOT_NEEDED = "not needed"
    CHECKED = "checked"  # Against the model's own config.
    MAPPED = "mapped"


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


def same(name: str, kind: Any, key: str, default: Any = None, **more: Any) -> Flag:
    return Flag(name, kind, Verdict.MAPPED, f"`{key}`", default, key, **more)


def mapped(name: str, kind: Any, note: str, default: Any = None, **more: Any) -> Flag:
    return Flag(name, kind, Verdict.MAPPED, note, default, **more)


def shape(name: str, kind: Any = int, **more: Any) -> Flag:
    return Flag(name, kind, Verdict.CHECKED, "against the model's own config", **more)


def needless(name: str, kind: Any, why: str, default: Any = None, **more: Any) -> Flag:
    return Flag(name, kind, Verdict.NOT_NEEDED, why, default, **more)


def hint(name: str, kind: Any, why: str = LACKING, default: Any = None, **more: Any) -> Flag:
    return Flag(name, kind, Verdict.HINT, why, default, **more)


def unsupported(name: str, kind: Any, why: str) -> Flag:
    return Flag(name, kind, Verdict.UNSUPPORTED, why, many=kind is not bool)


def each_of(declare: Callable[..., Flag], kinds: dict[str, Any], *more: Any, **options: Any) -> list[Flag]:
    """Flags that differ only in their names and kinds."""
    return [declare(name, kind, *more, **options) for name, kind in kinds.items()]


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
