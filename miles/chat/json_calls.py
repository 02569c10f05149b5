"""Reads the calls that Qwen, Llama 3 and Mistral write in JSON, such as `{"name": "weather", "arguments": {}}`.

SGLang 0.5.23 skips a bad call beside a good one, and wants white space that models such as Mistral-Nemo do not write.
"""

import json
import re
from typing import Any, NamedTuple

from miles.chat.python_calls import literal_at


class Notation(NamedTuple):
    """What stands before a call or a list of calls, what must follow it, and what may join the next to it."""

    opener: str
    closer: str = ""
    separator: str = "(?!)"
    takes_python: bool = False  # A dict as Python prints it.


_QWEN = Notation(r"<tool_call>\s*", closer=r"\s*</tool_call>")
NOTATIONS = {
    "qwen": _QWEN,
    "qwen25": _QWEN,
    "llama3": Notation(r"<\|python_tag\|>\s*|\A(?=\{)", r"\s*;?", r"\s*,?\s*(?=\{)", takes_python=True),
    "mistral": Notation(r"\[TOOL_CALLS\]\s*(?:(?P<name>[^\s\[{]+)\s*\[ARGS\]\s*)?"),
}
_UNOPENED_CALL = re.compile(r'\{\s*"name"\s*:')


def read_calls(reply: str, notation: Notation) -> tuple[str, list[tuple[Any, Any]]]:
    """The text around the calls, and each one's name and arguments. Raises if any is malformed."""
    opener, closer, separator = map(re.compile, (notation.opener, notation.closer, notation.separator))
    read = literal_at if notation.takes_python else json.JSONDecoder().raw_decode
    texts, at = [], 0
    calls: list[Any] = []
    while start := (separator.match(reply, at) if calls else None) or opener.search(reply, at):
        texts.append(reply[at : start.start()])
        value, at = read(reply, start.end())
        if name := start.groupdict().get("name"):
            value = {"name": name, "arguments": value}
        calls += value if isinstance(value, list) else [value]
        if not (end := closer.match(reply, at)):
            raise ValueError("a call is not closed")
        at = end.end()
    texts.append(reply[at:])
    if any(map(_UNOPENED_CALL.search, texts[1:])):
        raise ValueError("a call is not opened")
    return "".join(texts), [(call["name"], call.get("parameters") or call.get("arguments", {})) for call in calls]
