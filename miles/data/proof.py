"""Proves that a chat template shows all of a chat: its text is swapped for marks, and each is looked for."""

import functools
import logging
import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from miles.data.forms import END_THINK, THINKING_FIELDS, Tools, calls_of, function_of, thinking_of, with_function
from miles.data.messages import is_learned
from miles.data.probes import ASK, ASK_AGAIN, MARK, REPLY, mark
from miles.data.problems import BadRecord
from miles.data.template import ChatTemplate
from miles.sample import Messages

log = logging.getLogger(__name__)

_MAX_SHAPES = 4096
_OTHER_TEMPLATE = "set data.chat_template_args.chat_template to one that shows it"
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


@dataclass(frozen=True)
class _Part:
    """What a mark stands for. `message` is a position, or None for a tool's schema."""

    kind: str
    message: int | None = None
    is_thinking: bool = False


class Proof:
    """Checks that a template shows all of a chat, once for each shape. If `supervised`, chats hold their replies."""

    def __init__(self, template: ChatTemplate, supervised: bool) -> None:
        self._template, self._supervised = template, supervised
        self._cuts = re.compile(f"({'|'.join(map(re.escape, template.cuts))})") if template.cuts else None
        self._proven: dict[Hashable, frozenset[int]] = {}
        self._warn = functools.cache(log.warning)

    def check(self, messages: Messages, tools: Tools | None) -> frozenset[int]:
        """The messages to render whole, because the template would cut them. Raises if any text is lost even so."""
        tools = tools or self._template.arguments.get("tools")
        shape = tuple(map(self._shape, messages)), tuple(map(_tool_shape, tools or ()))
        if (whole := self._proven.get(shape)) is None:
            whole = self._prove(messages, tools)
            if len(self._proven) < _MAX_SHAPES:
                self._proven[shape] = whole
        return whole

    def _pieces(self, content: str) -> list[str]:
        """Text at the even positions, and between them the tags that the template may cut at."""
        return self._cuts.split(content) if self._cuts else [content]

    def _shape(self, message: dict[str, Any]) -> Hashable:
        pieces = self._pieces(message["content"])
        if len(message) == 2 and len(pieces) == 1:
            return str(message["role"])
        outline = tuple(piece if number % 2 else bool(piece.strip()) for number, piece in enumerate(pieces))
        calls = tuple((function_of(c) is c, bool(function_of(c).get("arguments"))) for c in calls_of(message))
        return message["role"], is_learned(message), outline, bool(thinking_of(message)), calls

    def _prove(self, messages: Messages, tools: Tools | None) -> frozenset[int]:
        parts: dict[str, _Part] = {}
        marked = [self._marked(message, number, parts) for number, message in enumerate(messages)]
        schemas = [_marked_tool(tool, parts) for tool in tools or ()]

        def lost(whole: frozenset[int]) -> list[_Part]:
            open_reply = not self._supervised
            shown = set(MARK.findall(self._template.render(marked, schemas, open_reply=open_reply, whole=whole)))
            missing = (part for text, part in parts.items() if text not in shown)
            return [part for part in missing if not self._may_be_lost(part, messages)]

        whole = frozenset(
            part.message
            for part in lost(frozenset())
            if part.message is not None and self._can_restore(messages[part.message])
        )
        for part in lost(whole):
            if part.kind in ("description", "parameters"):
                self._warn("The chat template shows each tool without its %s.", part.kind)
            elif not self._is_earlier_thinking(part, marked, schemas, parts):
                raise BadRecord(_loss(part, messages))
        return whole

    def _marked(self, message: dict[str, Any], number: int, parts: dict[str, _Part]) -> dict[str, Any]:
        pieces, calls, thinking = self._pieces(message["content"]), calls_of(message), thinking_of(message)
        is_only_text = len(pieces) == 1 and not calls and not thinking
        for place in range(0, len(pieces), 2):
            if pieces[place].strip() or is_only_text:
                is_thinking = message["role"] == "assistant" and place < len(pieces) - 1
                pieces[place] = _new_mark(parts, _Part("thinking" if is_thinking else "text", number, is_thinking))
        marked = {key: value for key, value in message.items() if key not in THINKING_FIELDS}
        marked["content"] = "".join(pieces)
        if thinking and thinking.strip() not in message["content"].rpartition(END_THINK)[0]:
            marked[THINKING_FIELDS[0]] = _new_mark(parts, _Part("thinking", number, True))
        marked["tool_calls"] = []
        for call in calls:
            changes: dict[str, Any] = {"name": _new_mark(parts, _Part("tool call", number))}
            if function_of(call).get("arguments"):
                changes["arguments"] = {"x": _new_mark(parts, _Part("tool call's arguments", number))}
            marked["tool_calls"].append(with_function(call, **changes))
        return marked

    def _may_be_lost(self, part: _Part, messages: Messages) -> bool:
        """Many templates drop the thinking of earlier turns, as their models expect."""
        return part.is_thinking and not self._learns(messages[part.message or 0])

    def _learns(self, message: dict[str, Any]) -> bool:
        return self._supervised and is_learned(message)

    def _can_restore(self, message: dict[str, Any]) -> bool:
        """Thinking from a field goes between think tags, which are wrong for a template that has its own notation."""
        if thinking_of(message):
            return END_THINK in self._template.cuts
        return len(self._pieces(message["content"])) > 1

    def _is_earlier_thinking(self, part: _Part, marked: Messages, schemas: Tools, parts: dict[str, _Part]) -> bool:
        """gpt-oss takes the text beside a call for thinking: it shows it, until the turn has been answered."""
        if part.message is None or not (message := marked[part.message])["tool_calls"] or self._learns(message):
            return False
        text = self._template.render(marked[: part.message + 1], schemas, open_reply=False)
        return part.kind == "text" and all(each in text for each, meant in parts.items() if meant == part)


class TurnMarkers:
    """Recognises a text that has been through the template already."""

    def __init__(self, template: ChatTemplate) -> None:
        chat = [ASK, REPLY, ASK_AGAIN]
        reply_end, user_end = template.after([ASK, REPLY]), template.after([ASK])
        self._user = template.after(chat, REPLY["content"]).removeprefix(reply_end).strip()
        before_reply = template.after(chat, ASK["content"])
        self._reply = re.split("</?think>", before_reply.removeprefix(user_end).strip() or before_reply)[0].strip()
        self._bos = template.tokenizer.bos_token or ""
        self._are_tags = bool(_TAG.search(self._user))
        # A text that has none of these is not in the template's form.
        self.signs = (self._user, self._reply) if self._user and self._reply else ()

    def are_in(self, text: str) -> bool:
        if not any(sign in text for sign in self.signs):
            return False
        starts = any(each.lstrip().startswith(self._user) for each in (text, text.lstrip().removeprefix(self._bos)))
        ends = text.rstrip().endswith(self._reply)
        if not self._are_tags:  # Words such as "User:" are in honest prompts too.
            return starts and ends
        has_turns = self._user in text and (self._reply in text or bool(_TAG.match(text.lstrip())))
        return starts or has_turns or (ends and bool(_TAG.search(self._reply)))


def _new_mark(parts: dict[str, _Part], part: _Part) -> str:
    parts[text := mark(len(parts))] = part
    return text


def _properties(function: dict[str, Any]) -> dict[str, Any] | None:
    parameters = function.get("parameters")
    found = parameters.get("properties") if isinstance(parameters, dict) else None
    return found if isinstance(found, dict) else None


def _tool_shape(tool: dict[str, Any]) -> Hashable:
    function = function_of(tool)
    return function is tool, bool(function.get("description")), bool(_properties(function))


def _marked_tool(tool: dict[str, Any], parts: dict[str, _Part]) -> dict[str, Any]:
    function = function_of(tool)
    changes: dict[str, Any] = {"name": _new_mark(parts, _Part("name"))}
    if function.get("description"):
        changes["description"] = _new_mark(parts, _Part("description"))
    if properties := _properties(function):
        one_more = {_new_mark(parts, _Part("parameters")): next(iter(properties.values()))}
        changes["parameters"] = function["parameters"] | {"properties": properties | one_more}
    return with_function(tool, **changes)


def _loss(part: _Part, messages: Messages) -> str:
    if part.message is None:
        return (
            "the chat template leaves out the tools, so the model would not see them. Use a model that knows tools, "
            f"or {_OTHER_TEMPLATE}. If they are not for the prompt, set data.tools_key=null."
        )
    role = messages[part.message]["role"]
    fix = 'End the chat at that turn, or give it "weight": 0' if part.is_thinking else "Remove it"
    return (
        f"the chat template leaves out the {part.kind} of a message with the role {role!r}, so the model would not "
        f"see it. {fix}, use another model, or {_OTHER_TEMPLATE}."
    )
