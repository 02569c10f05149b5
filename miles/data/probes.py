"""Finds the form that a chat template reads, by rendering short chats and looking for their text."""

import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from miles.data.forms import END_THINK, THINK, THINKING_FIELDS, Form, Nesting, Tools
from miles.sample import Messages

# Given a form, messages, tools and whether to open a reply, the text. None if the template refuses them.
Attempt = Callable[[Form, Messages, Tools | None, bool], str | None]

MARK = re.compile(r"80417\d{6}39265")
_NESTINGS: tuple[Nesting, ...] = ("as given", "nested", "flat")
_ROLES = frozenset(("system", "user", "assistant", "tool"))
# A mark in a list of parts that was printed, or in arguments that are a Python dict or JSON inside a string.
_GARBLED = re.compile(rf"""['"]text['"]: ?['"]{MARK.pattern}|(?:\{{'|\\")argument\b""")
_THINKING_BLOCK = re.compile(rf"{THINK}(\s*){MARK.pattern}(\s*){END_THINK}(\s*)")


def mark(number: int) -> str:
    """Text that no data has, and that no template escapes, trims or changes the case of."""
    return f"80417{number:06}39265"


def turn(role: str, number: int, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": mark(number), **more}


ARGUMENT = mark(11)
_FUNCTION = {"name": mark(10), "arguments": {"argument": ARGUMENT}}
_CALL = {"id": "call_0123456789abcdef", "type": "function", "function": _FUNCTION}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": ["x"]}
_SCHEMA = {"name": mark(12), "description": "Looks.", "parameters": _PARAMETERS}
TOOLS: Tools = [{"type": "function", "function": _SCHEMA}]
ASK, REPLY, ASK_AGAIN = turn("user", 1), turn("assistant", 2), turn("user", 3)
CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
RESULT = turn("tool", 4, tool_call_id=_CALL["id"])


def find_form(attempt: Attempt, source: str, with_tools: bool, supervised: bool) -> Form:
    """For each kind of input in turn, the first form in which the template shows it. If none does, the plainest."""
    form, offered = Form(ids="short" if "[TOOL_CALLS]" in source else "as given"), TOOLS if with_tools else None

    def shows(form: Form, messages: Messages, tools: Tools | None, wanted: Any) -> bool:
        text = attempt(form, messages, tools, messages[-1]["role"] != "assistant")
        return bool(text and not _GARBLED.search(text) and all(each in text for each in MARK.findall(repr(wanted))))

    def choose(changes: Iterable[dict[str, Any]], *chats: Messages) -> bool:
        nonlocal form
        for candidate in (replace(form, **change) for change in changes):
            if all(shows(candidate, chat, offered, chat) for chat in chats):
                form = candidate
                return True
        return False

    def either_content(role: str) -> list[dict[str, Any]]:
        return [{}, {"parts": form.parts ^ {role}}]

    if with_tools:
        every_kind = [TOOLS, [_SCHEMA], [{"name": mark(12), "parameters": _PARAMETERS}]]
        for parts, described, nesting in itertools.product((frozenset(), _ROLES), (False, True), _NESTINGS):
            candidate = replace(form, parts=parts, tools=nesting, needs_descriptions=described)
            if all(shows(candidate, [ASK], tools, [ASK, tools]) for tools in every_kind):
                form = candidate
                break
    choose([{}, {"parts": _ROLES}], [ASK])
    choose(either_content("assistant"), [ASK, REPLY, ASK_AGAIN])

    # Mistral's templates show the system message only while the user's turn is the last.
    system, ending = turn("system", 5), [REPLY] if supervised else []
    if choose([*either_content("system"), {"system": "nowhere"}], [system, ASK, *ending]) and form.system != "nowhere":
        later = [system, turn("system", 6), ASK, REPLY, turn("system", 7), ASK_AGAIN]
        choose([{}, {"system": "first"}], later)

    thoughtful = [ASK, REPLY | {"reasoning_content": mark(8)}]
    choose([{"thinking_field": field} for field in THINKING_FIELDS], thoughtful)
    if block := _THINKING_BLOCK.search(attempt(form, thoughtful, offered, False) or ""):
        form = replace(form, thinking_spaces=block.groups())

    ways: list[dict[str, Any]] = [
        {"calls": nesting, "arguments_as_text": as_text, "ids": ids}
        for ids, as_text, nesting in itertools.product((form.ids, "short", "named"), (False, True), _NESTINGS)
    ]
    if not supervised:  # DeepSeek-V3's shows calls only beside null, and then leaves the turn with no end to learn.
        ways += [way | {"text_beside_calls": "null"} for way in ways if way["ids"] == form.ids]
    if "<tool_call>" in source:  # SmolLM3's asks for calls in these tags, and reads no `tool_calls`.
        ways.append({"calls": "in content"})
    choose(ways, [ASK, CALLING], [ASK, CALLING | {"tool_calls": [_FUNCTION | {"id": _CALL["id"]}]}])
    choose([*either_content("tool"), {"ids": "short"}], [ASK, CALLING, RESULT])
    if form.thinking_field:  # gpt-oss's takes the text beside a call for thinking, and refuses to have both.
        with_text = CALLING | turn("assistant", 9)
        with_both = with_text | {"reasoning_content": mark(8)}
        choose([{}, {"text_beside_calls": "with thinking"}], [ASK, with_text], [ASK, with_both])
    return form
