"""Reads GLM's calls, such as `<tool_call>weather<arg_key>city</arg_key><arg_value>Bern</arg_value></tool_call>`.

GLM writes a string as it is. SGLang 0.5.23 decodes it, so that `"a"` loses its quotes and `1.10` its zero.
"""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

OPENER = "<tool_call>"
_NAME = re.compile(rf"{OPENER}\s*+([^\s<]++)")
_ARGUMENT = re.compile(r"\s*+<arg_key>([^<]*+)</arg_key>\s*+<arg_value>(.*?)</arg_value>", re.DOTALL)
_CLOSER = re.compile(r"\s*+</tool_call>")


def read_calls(reply: str, functions: Mapping[str, Any]) -> tuple[str, list[tuple[str, dict[str, Any]]]]:
    """The text around the calls, and each one's name and arguments. Raises if any is malformed or not on offer."""
    texts, calls, at = [], [], 0
    while (start := reply.find(OPENER, at)) >= 0:
        texts.append(reply[at:start])
        if not (name := _NAME.match(reply, start)):
            raise ValueError("a call has no name")
        properties = (functions[name[1]].get("parameters") or {}).get("properties") or {}
        arguments, at = {}, name.end()
        while argument := _ARGUMENT.match(reply, at):
            key, at = argument[1].strip(), argument.end()
            arguments[key] = _value(argument[2], set(_types(properties.get(key))))
        if not (closer := _CLOSER.match(reply, at)):
            raise ValueError("a call is not closed")
        calls.append((name[1], arguments))
        at = closer.end()
    return "".join([*texts, reply[at:]]), calls


def _value(text: str, types: set[str]) -> Any:
    if types - {"null"} == {"string"}:
        return None if text == "null" and "null" in types else text
    try:
        return json.loads(text)
    except ValueError:
        return text


def _types(schema: Any) -> Iterator[str]:
    if isinstance(schema, dict):
        own = schema.get("type") or ["string" if isinstance(each, str) else "other" for each in schema.get("enum", ())]
        yield from [own] if isinstance(own, str) else own
        for each in *schema.get("anyOf", ()), *schema.get("oneOf", ()):
            yield from _types(each)
