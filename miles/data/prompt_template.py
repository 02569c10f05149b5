"""Builds a prompt's text from a record's fields, by `data.prompt_template`."""

import json
import string
from typing import Any

from miles.config.inputs import plain_name
from miles.data.messages import is_blank
from miles.data.problems import BadRecord
from miles.errors import ConfigError

_ADVICE = "Write a field as {name}, and a literal brace twice."


class PromptTemplate:
    """Text with `{field}` in it, or `{field?}` for one that may be blank. A bare `{}` is text, as in `\\boxed{}`."""

    def __init__(self, template: str) -> None:
        try:
            parsed = list(string.Formatter().parse(template))
        except ValueError as error:
            raise ConfigError(f"data.prompt_template: {error}. {_ADVICE}") from None
        if any(spec or conversion for _, _, spec, conversion in parsed):
            raise ConfigError(f"data.prompt_template has braces around more than a field's name. {_ADVICE}")
        self._names: list[str] = []
        self._literals = [""]  # The text before each field, and after the last.
        for literal, name, _, _ in parsed:
            self._literals[-1] += literal + ("{}" if name == "" else "")
            if name:
                self._names.append(name)
                self._literals.append("")
        if not self._names:
            raise ConfigError(f"data.prompt_template names no field, so all prompts would be the same. {_ADVICE}")
        self._is_alpaca = "instruction" in map(plain_name, self._names)

    def keys(self, columns: tuple[str, ...] = ()) -> list[str]:
        """A column's own name may end in a question mark, as a survey's do."""
        own = set(map(plain_name, columns))
        return [name if plain_name(name) in own else name.removesuffix("?") for name in self._names]

    def fill(self, keys: list[str], values: list[Any]) -> str:
        pieces = [self._literals[0]]
        for name, key, value, literal in zip(self._names, keys, values, self._literals[1:], strict=True):
            if is_blank(value):
                self._check_optional(name, key)
                value = value if type(value) is str else ""
            pieces += [value if type(value) is str else _text(value), literal]
        if all(map(is_blank, values)):
            raise BadRecord("all the fields of data.prompt_template are blank. Fill one in, or remove the record.")
        return "".join(pieces)

    def _check_optional(self, name: str, key: str) -> None:
        is_marked = name.endswith("?") and plain_name(key) != plain_name(name)
        if not is_marked and not (self._is_alpaca and plain_name(name) == "input"):
            raise BadRecord(
                f'"{name}" is blank or missing, and data.prompt_template needs it. '
                f"Fill it in, or write {{{name}?}} if it may be blank."
            )


def _text(value: Any) -> str:
    is_json = isinstance(value, dict | list | int | float)
    return json.dumps(value, ensure_ascii=False, default=str) if is_json else str(value)
