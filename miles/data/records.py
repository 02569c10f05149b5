"""Turns one record of a data file into a prompt, a label and metadata."""

import json
import re
import string
from collections.abc import Iterable
from typing import Any

from miles.config.inputs import DataConfig, plain_name
from miles.errors import ConfigError
from miles.sample import Messages

MAX_RECORD_BYTES = 16 * 2**20
MAX_DEPTH = 64
TOO_LARGE = f"the record is over the limit of {MAX_RECORD_BYTES >> 20} MiB. Shorten or remove it."
TOO_DEEP = f"the record is nested more than {MAX_DEPTH} levels deep. Flatten or remove it."
NOT_UTF8 = "the text is not valid UTF-8. Save the file as UTF-8."

# Prompt, label, metadata and tools. A plain tuple, because a million are made at start-up.
Example = tuple[str | Messages, Any, dict[str, Any], list[dict[str, Any]] | None]

# How a record spells the required fields, and its label, tools and metadata if it has them.
_Spellings = tuple[list[str], str | None, str | None, str | None]

_ALL_BUT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[{")
_NOT_PLAIN_TEXT = re.compile(r'\s*+(?:\Z|\[\s*\{\s*"(?:role|content)")')  # Blank, or messages as JSON.


class BadRecord(Exception):
    """What is wrong with one record, and the fix. Whoever catches it knows the file and the line."""


def quoted(names: Iterable[Any]) -> str:
    shown = [f'"{str(name)[:40]}"' for name in names]
    return ", ".join(shown[:12]) + (", ..." if len(shown) > 12 else "") or "no fields"


class Fields:
    """Knows which field of a record means what."""

    def __init__(self, config: DataConfig, supervised: bool) -> None:
        self._config = config
        self._supervised = supervised
        self._template = None if config.prompt_template is None else _parse_template(config.prompt_template)
        self._spellings: dict[tuple[str, ...], _Spellings] = {}
        self.required = [name for _, name in self._template if name] if self._template else [config.prompt_key]
        self.label = config.label_key

    def example(self, record: Any) -> Example:
        """Takes the record apart: what is left of it becomes the metadata."""
        if type(record) is not dict:
            raise BadRecord(f'a record must be an object, such as {{"{self.required[0]}": ...}}, not {record!r:.40}.')
        names = tuple(record)
        required, label_key, tools_key, metadata_key = self._spellings.get(names) or self.spellings(names)
        prompt = self._fill(record, required) if self._template else record.pop(required[0])
        if type(prompt) is not str or _NOT_PLAIN_TEXT.match(prompt):
            prompt = _messages(prompt)
        label = record.pop(label_key, None)
        if label == "":  # A table cannot tell an empty cell from a missing one.
            label = None
        tools = _tools(record.pop(tools_key)) if tools_key else None
        if metadata_key and isinstance(entries := _decoded(record[metadata_key] or {}), dict):
            del record[metadata_key]
            record.update(entries)
        if tools:
            record["tools"] = tools
        if self._supervised:
            self._check_reply(prompt, label, record)
        return prompt, label, record, tools

    def spellings(self, names: tuple[str, ...]) -> _Spellings:
        fix = "Fix data.prompt_template; write a literal brace twice" if self._template else "Set data.prompt_key"
        required = []
        for wanted in self.required:
            if (name := _find(wanted, names)) is None:
                raise BadRecord(f'no "{wanted}" field (it has {quoted(names)}). {fix}.')
            required.append(name)
        label = _find(self.label, names)
        others = [name for name in names if name != label and name not in required]
        found = (required, label, _find(self._config.tools_key, others), _find(self._config.metadata_key, others))
        if len(self._spellings) < 1024:
            self._spellings[names] = found
        return found

    def _fill(self, record: dict[str, Any], names: list[str]) -> str:
        assert self._template
        fields, pieces = iter(names), []
        for literal, name in self._template:
            value = record[next(fields)] if name else ""
            if value is None:
                raise BadRecord(f'"{name}" is null, and data.prompt_template needs it. Fill it in.')
            pieces += [literal, value if type(value) is str else json.dumps(value, ensure_ascii=False, default=str)]
        return "".join(pieces)

    def _check_reply(self, prompt: str | Messages, label: Any, others: dict[str, Any]) -> None:
        if label is None and (isinstance(prompt, str) or all(m["role"] != "assistant" for m in prompt)):
            raise BadRecord(
                f"there is no assistant turn or label to learn from (the other fields: {quoted(others)}). "
                "Add one, or set data.label_key."
            )


def check_limits(encoded: bytes, example: Example) -> None:
    if len(encoded) > MAX_RECORD_BYTES:
        raise BadRecord(TOO_LARGE)
    if len(encoded.translate(None, _ALL_BUT_BRACKETS)) <= MAX_DEPTH:
        return
    level = [example[0], example[1], *example[2].values()]
    for _ in range(MAX_DEPTH):
        nested = [value for value in level if type(value) in (dict, list)]
        if not nested:
            return
        level = [inner for value in nested for inner in (value.values() if type(value) is dict else value)]
    raise BadRecord(TOO_DEEP)


def _find(wanted: str | None, names: Iterable[str]) -> str | None:
    if wanted is None or wanted in names:
        return wanted
    found = [name for name in names if plain_name(name) == plain_name(wanted)]
    if len(found) > 1:
        raise BadRecord(f'{quoted(found)} could each be the "{wanted}" field. Rename one.')
    return found[0] if found else None


def _parse_template(template: str) -> list[tuple[str, str | None]]:
    """Pairs of literal text and the field that follows it. A bare `{}` is text, for the sake of `\\boxed{}`."""
    advice = "Write a field as {name}, and a literal brace twice."
    try:
        parsed = list(string.Formatter().parse(template))
    except ValueError as error:
        raise ConfigError(f"data.prompt_template: {error}. {advice}") from None
    if any(spec or conversion for _, _, spec, conversion in parsed):
        raise ConfigError(f"data.prompt_template has braces around more than a field's name. {advice}")
    if not any(name for _, name, _, _ in parsed):
        raise ConfigError(f"data.prompt_template names no field, so all prompts would be the same. {advice}")
    return [(literal + "{}", None) if name == "" else (literal, name) for literal, name, _, _ in parsed]


def _decoded(value: Any) -> Any:
    """Tables hold lists and objects as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def _messages(prompt: Any) -> Messages:
    if prompt is None or type(prompt) is str:
        prompt = _decoded(prompt) if prompt and prompt.strip() else []
    if type(prompt) is not list:
        raise BadRecord(f"the prompt must be text or a valid list of messages, not {prompt!r:.60}.")
    blank = True
    for index, message in enumerate(prompt):
        prompt[index] = message = _message(message, index + 1)
        blank = blank and not message["content"].strip()
    if blank:
        raise BadRecord("the prompt is empty. Fill it in, or remove the record.")
    return prompt


def _message(message: Any, number: int) -> dict[str, Any]:
    if type(message) is not dict or type(message.get("role")) is not str:
        raise BadRecord(f'message {number} must look like {{"role": "user", "content": "..."}}, not {message!r:.60}.')
    content = message.get("content")
    if type(content) is str and len(message) == 2:
        return message
    if content is None and message.get("tool_calls"):
        content = ""
    elif type(content) is list and all(type(part) is dict and type(part.get("text")) is str for part in content):
        content = "".join(part["text"] for part in content)
    if type(content) is not str:
        raise BadRecord(f'the "content" of message {number} must be text, not {content!r:.60}.')
    return {key: value for key, value in message.items() if value is not None} | {"content": content}


def _tools(value: Any) -> list[dict[str, Any]] | None:
    tools = _decoded(value)
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadRecord(
            f"the tools must be a list of JSON schemas, not {value!r:.60}. "
            "If the field means something else, set data.tools_key=null."
        )
    return tools or None
