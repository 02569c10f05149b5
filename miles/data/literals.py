"""Reads the lists and objects that a table holds as text: JSON, or what Python and NumPy print."""

import ast
import json
import math
import re
import warnings
from collections.abc import Iterator
from typing import Any

_OPENS = re.compile(r"\s*+(?:[\[{(]|array\()")
_TOKEN = re.compile(
    r"""[\s,]*+(?:
        (?P<text>u?'(?:[^'\\\n]++|\\.)*+'|u?"(?:[^"\\\n]++|\\.)*+")
      | (?P<number>[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?)(?![\w.+-])
      | (?P<dtype>dtype=(?:\w++|'[^']*+'))
      | (?P<call>(?:array|list|np\.\w++)\()
      | (?P<word>[\w.]++|\S)
      | (?P<end>\Z)
    )""",
    re.VERBOSE | re.ASCII,
)
_WORDS = {"None": None, "True": True, "False": False, "np.True_": True, "np.False_": False, "nan": math.nan}
_CLOSERS = {"[": "]", "(": ")", "{": "}"}


def decoded(value: Any) -> Any:
    """The list or object that `value` spells. Any other value, or other text, comes back as it is."""
    if type(value) is not str or not _OPENS.match(value):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    # Not `ast.literal_eval`: NumPy writes no commas, so it would read ['a' 'b'] as ['ab'].
    tokens = (token for token in _TOKEN.finditer(value) if token.lastgroup not in ("dtype", "end"))
    try:
        found = _value(next(tokens), tokens)
        return value if next(tokens, None) else found
    except (ValueError, SyntaxError, TypeError, StopIteration, RecursionError):
        return value


def _value(token: re.Match[str], tokens: Iterator[re.Match[str]]) -> Any:
    kind = token.lastgroup or "word"
    text = token[kind]
    if kind == "text":
        return _unescaped(text)
    if kind == "number":
        return int(text) if text.lstrip("+-").isdigit() else float(text)
    if kind == "call":
        [inner] = _items(")", tokens)
        return inner
    if text in _WORDS:
        return _WORDS[text]
    if text not in _CLOSERS:
        raise ValueError(text)
    items = _items(_CLOSERS[text], tokens)
    return dict(zip(items[::2], items[1::2], strict=True)) if text == "{" else items


def _items(closer: str, tokens: Iterator[re.Match[str]]) -> list[Any]:
    """The values up to `closer`. Those of an object are its keys and values in turn."""
    items: list[Any] = []
    while (token := next(tokens))["word"] != closer:
        items.append(_value(token, tokens))
        if closer == "}" and len(items) % 2 and next(tokens)["word"] != ":":
            raise ValueError("a set")
    return items


def _unescaped(literal: str) -> str:
    if "\\" not in literal:
        return literal.removeprefix("u")[1:-1]
    with warnings.catch_warnings(action="ignore"):  # Of an unknown escape, which stays as it is.
        return ast.literal_eval(literal)
