"""Reads OLMo 3's calls, such as `<function_calls>weather(city="Bern")</function_calls>`. SGLang 0.5.23 cannot."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any

OPENER, _CLOSER = "<function_calls>", "</function_calls>"
# Python's own parser would refuse names such as `get-weather` and `from`, which schemas do have.
_STRING_OR_PUNCTUATION = re.compile(r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?|[(\[{}\]),]""", re.DOTALL)


def read_calls(reply: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each call's name and arguments. Raises for a value that is no literal, and unless the calls end the reply."""
    block, closer, after = reply.partition(OPENER)[2].replace(_CLOSER + OPENER, "\n").rpartition(_CLOSER)
    if not closer or after.strip():
        raise ValueError("the calls are not closed, or text follows them")
    depth, start, name = 0, 0, ""
    arguments: dict[str, Any] = {}
    for found in _STRING_OR_PUNCTUATION.finditer(block):
        opens, closes = found[0] in "([{", found[0] in ")]}"
        before = block[start : found.start()] if depth < 2 else ""
        if depth == 0 and opens:
            name, arguments, start = before.strip(", \n"), {}, found.end()
        elif depth == 1 and (closes or found[0] == ","):
            if before.strip():
                key, value = before.split("=", 1)
                arguments[key.strip()] = _literal(value.strip())
            start = found.end()
            if closes:
                yield name, arguments
        depth += opens - closes
    if depth or block[start:].strip(", \n"):
        raise ValueError("a call is not whole")


def literal_at(text: str, start: int) -> tuple[Any, int]:
    """The dict or list that starts there, and where it ends."""
    depth = 0
    for found in _STRING_OR_PUNCTUATION.finditer(text, start):
        depth += (found[0] in "([{") - (found[0] in ")]}")
        if not depth:
            return _literal(text[start : found.end()]), found.end()
    raise ValueError("a value is not whole")


def _literal(text: str) -> Any:
    """The template writes JSON, and the model may write Python."""
    try:
        return json.loads(text)
    except ValueError:
        with warnings.catch_warnings(action="ignore"):  # Python warns of an escape that it does not know.
            return json.loads(json.dumps(ast.literal_eval(text)))
