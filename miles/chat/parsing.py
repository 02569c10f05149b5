"""Splits a reply into its thinking, its text and its tool calls."""

import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from miles.chat import harmony
from miles.chat.tool_calls import HARMONY, ToolCall, json_call, known_parsers, parser_for, split_calls
from miles.data.forms import END_THINK, THINK, Tools
from miles.errors import ConfigError

_OPEN_THINKING = re.compile(rf"{THINK}\s*\Z")
_SPACE_BEFORE_THINKING = re.compile(rf"\A\s+(?={THINK})")


class Parts(NamedTuple):
    """What a reply holds."""

    thinking: str
    text: str
    calls: list[ToolCall]


class ReplyParser:
    """The parsers for a template's thinking and tool calls, or those that `engine.args` names.

    Making one imports SGLang, which takes seconds.
    """

    def __init__(self, template: str, engine_args: Mapping[str, Any]) -> None:
        from sglang.srt.parser.reasoning_parser import ReasoningParser

        logging.getLogger("sglang").setLevel(logging.CRITICAL)  # It logs each malformed call, in the model's words.
        self.tool_parser: str | None = engine_args.get("tool_call_parser") or parser_for(template)
        self._reasoning_parser = engine_args.get("reasoning_parser") or _reasoning_parser_for(template)
        for key, name, known in [
            ("tool_call_parser", self.tool_parser, known_parsers()),
            ("reasoning_parser", self._reasoning_parser, list(ReasoningParser.DetectorMap)),
        ]:
            if name and name not in known:
                raise ConfigError(f"engine.args.{key}={name} cannot serve an agent. Use one of: {', '.join(known)}.")

    def parse(self, reply: str, tools: Tools, *, prompt_end: str, continues: bool) -> Parts:
        """`continues` says that the prompt ends inside the answer."""
        if HARMONY in (self.tool_parser, self._reasoning_parser):
            return _harmony_parts(harmony.ANSWER_HEADER + reply if continues else reply, tools)
        thinking, text = self._split_thinking(reply, prompt_end)
        if not (tools and self.tool_parser):
            return Parts(thinking, text, [])
        return Parts(thinking, *split_calls(self.tool_parser, text, tools))

    def _split_thinking(self, reply: str, prompt_end: str) -> tuple[str, str]:
        """Both keep their white space, so that the turn can be put together again as it was sampled."""
        from sglang.srt.parser.reasoning_parser import ReasoningParser

        if not self._reasoning_parser:
            return "", reply
        # GLM-4.5 writes a new line first, after which SGLang 0.5.23 would take the tag for a part of the thinking.
        reply = _SPACE_BEFORE_THINKING.sub("", reply)
        opened = _OPEN_THINKING.search(prompt_end)
        if self._reasoning_parser in ("qwen3", "kimi_k2") and not opened and not reply.startswith(THINK):
            return "", reply  # A tag further on is text, such as an argument of a call.
        if opened and not reply.startswith(THINK):
            reply = opened[0] + reply
        parser = ReasoningParser(self._reasoning_parser, stream_reasoning=False, force_reasoning=bool(opened) or None)
        thinking, text = parser.parse_non_stream(reply)
        return thinking or "", text or ""


def _reasoning_parser_for(template: str) -> str | None:
    """The two differ only in the marker at which a call ends thinking that was not closed."""
    if THINK not in template and END_THINK not in template:
        return None
    return "kimi_k2" if parser_for(template) == "kimi_k2" else "qwen3"


def _harmony_parts(reply: str, tools: Tools) -> Parts:
    thoughts, texts, calls = [], [], []
    for is_thinking, recipient, body in harmony.read_messages(reply):
        if recipient and (call := json_call(recipient, body, tools)):
            calls.append(call)
        elif recipient:
            texts.append(f"to={recipient} {body}")
        elif is_thinking:
            thoughts.append(body)
        else:
            texts.append(body)
    return Parts("\n\n".join(thoughts), "\n\n".join(texts), calls)
