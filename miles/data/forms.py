"""Puts messages and tools into the form that a chat template reads."""

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from miles.sample import Messages

THINK, END_THINK = "<think>", "</think>"
THINKING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_SPACES = ("\n", "\n", "\n\n")  # After `<think>`, before `</think>` and after it, as Qwen writes them.
_ID_LENGTH = 9

Tools = list[dict[str, Any]]
# Where a name lies: under "function" as in OpenAI's format, beside "type", or in whichever place it came.
Nesting = Literal["as given", "nested", "flat"]
# Given the id that a call came with and the name of its tool, the id to show.
_NewId = Callable[[Any, Any], str]


@dataclass(frozen=True)
class Form:
    """How one template wants its input. The defaults change the least."""

    parts: frozenset[str] = frozenset()  # The roles whose content is a list of parts.
    system: Literal["anywhere", "first", "nowhere"] = "anywhere"  # Elsewhere its text joins a user's turn.
    thinking_field: str | None = None  # Without one, thinking goes in the content, between tags.
    thinking_spaces: tuple[str, ...] = _SPACES
    calls: Nesting | Literal["in content"] = "as given"
    arguments_as_text: bool = False
    ids: Literal["as given", "short", "named"] = "as given"
    text_beside_calls: Literal["as given", "with thinking", "null"] = "as given"
    tools: Nesting = "as given"
    needs_descriptions: bool = False

    def messages(self, messages: Messages) -> Messages:
        """New messages: the given ones stay as they are."""
        prepared = [self._message(message) for message in messages]
        if self.system != "anywhere":
            prepared = _without_system(prepared, keep_first=self.system == "first")
        if self.ids != "as given":
            _replace_ids(prepared, _short_ids() if self.ids == "short" else _named_ids())
        for message in prepared:
            if message["role"] in self.parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
        return prepared

    def schemas(self, tools: Tools) -> Tools:
        if self.needs_descriptions:
            tools = [with_function(tool, description=function_of(tool).get("description") or "") for tool in tools]
        return [_nested_as(self.tools, tool) for tool in tools]

    def _message(self, given: dict[str, Any]) -> dict[str, Any]:
        if len(given) == 2:
            return dict(given)
        thinking, calls = thinking_of(given), [self._with_arguments(call) for call in calls_of(given)]
        rewritten = ("weight", "tool_calls", "function_call", *THINKING_FIELDS)
        message = {key: value for key, value in given.items() if key not in rewritten}
        if self.calls == "in content":
            message["content"] = "\n".join(filter(None, [message["content"], *map(_as_text, calls)]))
        elif calls:
            message["tool_calls"] = [_nested_as(self.calls, call) for call in calls]
        if thinking and calls and self.text_beside_calls == "with thinking":
            thinking, message["content"] = _joined(thinking, message["content"].strip()), ""
        if thinking and self.thinking_field:
            message[self.thinking_field] = thinking
        elif thinking:
            message["content"] = with_thinking(given | message)
        if calls and self.text_beside_calls == "null":
            message["content"] = None
        return message

    def _with_arguments(self, call: dict[str, Any]) -> dict[str, Any]:
        """OpenAI's format has them as JSON text, and most templates want the object."""
        function = function_of(call)
        if function is call and "arguments" not in call and self.calls == "as given":
            return call
        arguments = _decoded(function.get("arguments") or {}, f"the arguments of {function.get('name')!r}")
        return with_function(call, arguments=_json(arguments) if self.arguments_as_text else arguments)


def function_of(entry: dict[str, Any]) -> dict[str, Any]:
    """The part of a call or a schema that has the name."""
    return entry["function"] if isinstance(entry.get("function"), dict) else entry


def with_function(entry: dict[str, Any], **changes: Any) -> dict[str, Any]:
    function = function_of(entry)
    return entry | changes if function is entry else entry | {"function": function | changes}


def calls_of(message: dict[str, Any]) -> list[dict[str, Any]]:
    """Raises ValueError for what is not a list of calls."""
    calls = _decoded(message.get("tool_calls") or message.get("function_call") or [], "the tool calls")
    calls = [calls] if isinstance(calls, dict) else calls
    if not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
        raise ValueError(f"the tool calls must be a list of objects, not {calls!r:.60}")
    return calls


def thinking_of(message: dict[str, Any]) -> str:
    """The thinking that a message has beside its content."""
    found = (message.get(field) for field in THINKING_FIELDS)
    return next((text for text in found if isinstance(text, str) and text.strip()), "")


def with_thinking(message: dict[str, Any], spaces: tuple[str, ...] = _SPACES) -> str:
    """The content, after the thinking in its tags."""
    thinking, content = thinking_of(message).strip(), str(message["content"])
    if not thinking or thinking in content.rpartition(END_THINK)[0]:
        return content
    bare = thinking.removeprefix(THINK).removesuffix(END_THINK).strip()
    return f"{THINK}{spaces[0]}{bare}{spaces[1]}{END_THINK}{spaces[2]}{content}"


def _decoded(value: Any, what: str) -> Any:
    try:
        while isinstance(value, str):  # Some writers encode twice.
            value = json.loads(value)
    except ValueError:
        raise ValueError(f"{what} are not valid JSON: {value!r:.60}") from None
    return value


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_text(call: dict[str, Any]) -> str:
    function = function_of(call)
    return f"<tool_call>\n{_json({'name': function.get('name'), 'arguments': function['arguments']})}\n</tool_call>"


def _nested_as(nesting: str, entry: dict[str, Any]) -> dict[str, Any]:
    function = function_of(entry)
    if nesting == "flat" and function is not entry:
        return {key: value for key, value in entry.items() if key != "function"} | function
    if nesting != "nested":
        return entry
    if function is entry:
        inner = {key: value for key, value in entry.items() if key not in ("id", "type")}
        entry = {key: value for key, value in entry.items() if key not in inner} | {"function": inner}
    return entry if "type" in entry else {"type": "function"} | entry


def _without_system(messages: Messages, keep_first: bool) -> Messages:
    """A system message goes at the start of the user's turn after it, or else at the end of the one before."""
    kept: Messages = []
    waiting: list[str] = []

    def place_waiting() -> None:
        if kept and kept[-1]["role"] == "user":
            waiting.insert(0, kept.pop()["content"])
        kept.append({"role": "user", "content": _joined(*waiting)})

    for message in messages:
        if message["role"] != "system":
            if waiting and message["role"] == "user":
                message["content"] = _joined(*waiting, message["content"])
            elif waiting:
                place_waiting()
            kept.append(message)
            waiting.clear()
        elif keep_first and not kept:
            kept.append(message)
        elif keep_first and kept[-1]["role"] == "system":
            kept[-1]["content"] = _joined(kept[-1]["content"], message["content"])
        else:
            waiting.append(message["content"])
    if waiting:
        place_waiting()
    return kept


def _joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _short_ids() -> _NewId:
    """Mistral's templates want nine letters or digits. Ids that differ stay different."""
    short: dict[Any, str] = {}

    def shortened(given: Any, _: Any) -> str:
        if given not in short:
            tail = re.sub(r"[^0-9A-Za-z]", "", given if isinstance(given, str) else "")[-_ID_LENGTH:]
            new, number = tail.zfill(_ID_LENGTH), len(short)
            while new in short.values():
                new, number = str(number).zfill(_ID_LENGTH), number + 1
            short[given] = new
        return short[given]

    return shortened


def _named_ids() -> _NewId:
    """Kimi K2's template shows a call's id in place of its name. The model numbers them through the whole chat."""
    numbers = itertools.count()
    return lambda _, name: f"functions.{name or 'unknown'}:{next(numbers)}"


def _replace_ids(messages: Messages, new_id: _NewId) -> None:
    """A result follows the call whose id it has, or else the first that is unanswered."""
    replaced: dict[Any, str] = {}
    unanswered: list[str] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            given = [call.get("id") or object() for call in calls]
            unanswered = [new_id(old, function_of(call).get("name")) for old, call in zip(given, calls, strict=True)]
            replaced |= zip(given, unanswered, strict=True)
            message["tool_calls"] = [call | {"id": new} for call, new in zip(calls, unanswered, strict=True)]
        elif message["role"] == "tool":
            in_order, old = unanswered.pop(0) if unanswered else None, message.get("tool_call_id")
            message["tool_call_id"] = replaced.get(old) or in_order or new_id(old or object(), None)
