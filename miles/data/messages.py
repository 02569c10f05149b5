"""Turns chats, as data sets spell them, into messages with text and the roles system, user, assistant and tool."""

import json
import re
from collections.abc import Collection
from typing import Any

from miles.config.inputs import plain_name
from miles.data.literals import decoded
from miles.data.problems import BadRecord
from miles.sample import Messages

IMAGE_PART = "\0image\0"  # In a message's text, for each of its `images`, until those are read.
_CALL = "function_call"  # ShareGPT gives an assistant's call a turn of its own.
_ALIASES = {
    "system": ("developer",),
    "user": ("human", "prompter"),
    "assistant": ("gpt", "chatgpt", "model", "ai", "bot", "chatbot", "bard", "bing"),
    "tool": ("function", "ipython", "observation", "tool_response", "tool_result", "function_response"),
    _CALL: ("tool_call",),
}
_ROLES = {plain_name(name): role for role, names in _ALIASES.items() for name in (role, *names)}
_OWN_ROLES = ("user", "assistant", "system", "tool")
_ROLE_KEYS = ("role", "from")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_IMAGE_KEYS = {"image", "image_url"}
_LOSS_MARKS = ("weight", "step_loss_mask", "loss_mask", "loss", "train", "training", "trainable")
_IS_LEARNED = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}

_OPENS_OBJECT = re.compile(r"""\s*+(?:array\()?[\[(]?\s*+\{\s*+u?["']""")
_OPENS_CHAT = re.compile(r"""\s*+\[\s*+\{\s*+["'](?:role|content)["']""")
_CLOSES_LIST = re.compile(r"\}\s*+\]")
_HAS_SPEAKER = re.compile(r"""["'](?:role|from)["']\s*:\s*["'](?:system|user|human)["']""", re.IGNORECASE)


def is_blank(value: Any) -> bool:
    """Whether a value is what files have in place of a missing one: null, NaN, or no text."""
    return not value.strip() if type(value) is str else value is None or value != value


def as_chat(value: Any) -> list[Any] | None:
    """The turns that `value` holds, if it is a message or a list of them, or the text of either."""
    if type(value) is str and _OPENS_OBJECT.match(value):
        value = decoded(value)
    turns = [value] if type(value) is dict else value
    if type(turns) is not list or not turns or not all(type(turn) is dict for turn in turns):
        return None
    if any(_known_role(turn) for turn in turns):
        return turns
    # Other data has such keys too, as in {"from": "Paris", "value": 3}.
    return turns if type(value) is list and _has_openai_form(turns) else None


def as_reply(label: Any) -> list[Any] | None:
    """The turns of a label. Without the assistant's it is an answer in JSON, unless it is a list in OpenAI's form."""
    turns = as_chat(label)
    if not turns or any(_known_role(turn) in ("assistant", _CALL) for turn in turns):
        return turns
    return turns if type(decoded(label)) is list and _has_openai_form(turns) else None


def read_prompt(value: Any, supervised: bool, kept_roles: Collection[str]) -> str | Messages:
    if type(value) is not list:
        if is_blank(value):
            value = []
        elif turns := as_chat(value):
            value = turns
        elif type(value) is str and not _is_broken_chat(value):
            return value
        else:
            raise BadRecord(f"the prompt must be text or a valid list of messages, not {value!r:.60}.")
    messages = read_messages(value, supervised, kept_roles)
    for message in messages:
        if message["content"].strip():
            return messages
    raise BadRecord("the prompt is empty. Fill it in, or remove the record.")


def read_messages(turns: list[Any], supervised: bool, kept_roles: Collection[str] = ()) -> Messages:
    """If `supervised`, an assistant turn that is marked as not to be learned gets `"weight": 0`."""
    messages: Messages = []
    for number, turn in enumerate(turns, 1):
        if (
            type(turn) is dict
            and len(turn) == 2
            and turn.get("role") in _OWN_ROLES
            and type(turn.get("content")) is str
        ):
            messages.append(turn)
            continue
        message = _message(turn, number, kept_roles)
        is_call = message["role"] == _CALL
        if is_call:
            message |= {"role": "assistant", "content": "", "tool_calls": _calls(message["content"], number)}
        if supervised and message["role"] == "assistant" and not _marks_allow_learning(message, number):
            message["weight"] = 0
        last = messages[-1] if messages else {}
        if is_call and last.get("role") == "assistant" and last.get("weight") == message.get("weight"):
            messages[-1] = last | {"tool_calls": [*last.get("tool_calls", ()), *message["tool_calls"]]}
        else:
            messages.append(message)
    return messages


def roles_to_keep(known: Collection[str]) -> frozenset[str]:
    """Of the roles that a template knows, those that no other stands for: its own, and its word for a tool."""
    meanings = (None,) if "tool" in known else (None, "tool")
    return frozenset(role for role in known if _ROLES.get(plain_name(role)) in meanings)


def as_messages(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def joined(first: Messages, second: Messages) -> Messages:
    """One chat after the other. Data sets often have the whole chat as the second, and then nothing is repeated."""
    for start in (0, 1) if first and first[0]["role"] == "system" else (0,):
        for skip in (0, 1) if not start and second[0]["role"] == "system" else (0,):
            own = first[start:]
            if own and _said(own) == _said(second[skip : skip + len(own)]):
                return first[:start] + second
    return first + second


def is_learned(message: dict[str, Any]) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def has_reply(messages: Messages) -> bool:
    """Whether there is an assistant turn to learn. Besides its text, it may hold calls or thinking."""
    return any(
        is_learned(message)
        and any(not is_blank(value) for key, value in message.items() if key != "role" and key not in _LOSS_MARKS)
        for message in messages
    )


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = None if is_blank(value) or value == "null" else decoded(value)
    if not tools:
        return None
    if type(tools) is dict and ("parameters" in tools or "function" in tools):
        tools = [tools]
    if type(tools) is list:
        tools = [decoded(tool) for tool in tools]
    if type(tools) is not list or not all(type(tool) is dict for tool in tools):
        raise BadRecord(
            f"the tools must be a list of JSON schemas, not {value!r:.60}. "
            "If the field means something else, set data.tools_key=null."
        )
    return tools


def as_function(entry: dict[str, Any]) -> dict[str, Any]:
    """A bare schema or call, in the form that chat templates take."""
    return entry if "function" in entry else {"type": "function", "function": entry}


def _has_openai_form(turns: list[Any]) -> bool:
    return all("role" in turn and "content" in turn for turn in turns)


def _said(messages: Messages) -> list[tuple[str, str]]:
    return [(message["role"], message["content"].strip()) for message in messages]


def _is_broken_chat(text: str) -> bool:
    """Such as a cell that a spreadsheet has cut short. A chat that is quoted before a question is text."""
    if not text.lstrip().startswith("[") or not _OPENS_OBJECT.match(text):
        return False
    if type(value := decoded(text)) is list:
        roles = [turn.get(_key(turn, _ROLE_KEYS)) if type(turn) is dict else None for turn in value]
        is_known = [type(role) is str and plain_name(role) in _ROLES for role in roles]
        return bool(_OPENS_CHAT.match(text)) or all(is_known)
    if (end := _CLOSES_LIST.search(text)) and type(decoded(text[: end.end()])) is list:
        return False
    return bool(_OPENS_CHAT.match(text) or _HAS_SPEAKER.search(text))


def _key(turn: dict[Any, Any], wanted: tuple[str, ...]) -> Any:
    """The first of the wanted keys that has a value, as the turn spells it."""
    for name in wanted:
        if turn.get(name) is not None:
            return name
    return next((key for key in turn if plain_name(str(key)) in wanted and turn[key] is not None), None)


def _known_role(turn: dict[Any, Any]) -> str | None:
    """The role of an object that is surely a message."""
    role = turn.get(_key(turn, _ROLE_KEYS))
    has_content = _key(turn, _CONTENT_KEYS) or turn.get("tool_calls") or turn.get(_CALL)
    return _ROLES.get(plain_name(role)) if type(role) is str and has_content else None


def _message(turn: Any, number: int, kept_roles: Collection[str]) -> dict[str, Any]:
    turn = decoded(turn)
    if type(turn) is not dict or type(turn.get(role_key := _key(turn, _ROLE_KEYS))) is not str:
        raise BadRecord(f'message {number} must look like {{"role": "user", "content": "..."}}, not {turn!r:.60}.')
    role = turn[role_key] if turn[role_key] in kept_roles else _ROLES.get(plain_name(turn[role_key]))
    if role is None:
        raise BadRecord(
            f"message {number} has the role {turn[role_key]!r:.40}, which is not known. "
            "Use system, user, assistant or tool."
        )
    names = {role_key: "role", _key(turn, _CONTENT_KEYS): "content"}
    message: dict[Any, Any] = {names.get(key, key): value for key, value in turn.items() if value is not None}
    if type(message.get("tool_calls")) is str:
        calls = message.pop("tool_calls")
        if not is_blank(calls) and calls != "null" and decoded(calls):
            message["tool_calls"] = _calls(calls, number)
    if message.get(_CALL) and not message.get("tool_calls"):  # OpenAI's older form.
        message["tool_calls"] = _calls(message.pop(_CALL), number)
    if type(parts := message.get("content")) is list and (images := [x for x in parts if _is_image(x, role)]):
        message |= {"content": [_as_text_part(part, role) for part in parts], "images": images}
    return message | {"role": role, "content": _content(message, role, number)}


def _content(message: dict[str, Any], role: str, number: int) -> str:
    content = message.get("content")
    if type(content) is str:
        return content
    if is_blank(content) and message.get("tool_calls"):
        return ""
    has_media = type(content) is list and any(type(part) is dict and _is_media(part) for part in content)
    is_text = type(content) is list and all(type(part) is dict and type(part.get("text")) is str for part in content)
    if is_text and not has_media:
        return "".join(part["text"] for part in content or ())
    if role in ("tool", _CALL) and not is_blank(content) and not has_media:
        return json.dumps(content, ensure_ascii=False, default=str)
    raise BadRecord(f'the "content" of message {number} must be text, not {content!r:.60}.')


def _as_text_part(part: Any, role: str) -> Any:
    if _is_image(part, role):
        return {"text": IMAGE_PART + ("" if part.get("type") else str(part.get("text") or ""))}
    return {"text": part} if type(part) is str else part


def _is_image(part: Any, role: str) -> bool:
    """A tool's result may be a list of records, and a record with an `image` among its fields is no part."""
    if type(part) is not dict:
        return False
    if part.get("type"):
        return "image" in str(part["type"])
    filled = {key for key, value in part.items() if value}
    return bool(filled & _IMAGE_KEYS) and (role not in ("tool", _CALL) or filled <= _IMAGE_KEYS)


def _is_media(part: dict[str, Any]) -> bool:
    return any(kind in str(part.get("type")) for kind in ("audio", "video"))


def _calls(value: Any, number: int) -> list[dict[str, Any]]:
    calls = decoded(value)
    calls = calls if type(calls) is list else [calls]
    if not calls or not all(type(call) is dict and ("name" in call or "function" in call) for call in calls):
        raise BadRecord(
            f'the call in message {number} must look like {{"name": "add", "arguments": {{...}}}}, not {value!r:.60}.'
        )
    return [as_function(call) for call in calls]


def _marks_allow_learning(message: dict[str, Any], number: int) -> bool:
    marks = {key: message[key] for key in _LOSS_MARKS if not is_blank(message.get(key))}
    answers = [_IS_LEARNED.get(str(value).strip().lower()) for value in marks.values()]
    for (key, value), answer in zip(marks.items(), answers, strict=True):
        if answer is None:
            raise BadRecord(
                f'message {number} has "{key}": {value!r:.20}, but a turn is learned whole or not at all. Write 1 or 0.'
            )
    return all(answers)
