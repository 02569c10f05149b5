"""Splits a reply into its thinking, its text and its tool calls."""

import asyncio
import functools
import logging
import re
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from miles.chat import harmony
from miles.chat.tool_calls import HARMONY, json_call, known_parsers, parser_for, split_calls
from miles.chat.turn import ToolCall
from miles.data.forms import END_THINK, THINK, Tools
from miles.errors import ConfigError

_OPEN_THINKING = re.compile(rf"{THINK}\s*\Z")
_SPACE_BEFORE_THINKING = re.compile(rf"\A\s+(?={THINK})")
_THINKING_TAGS = re.compile(rf"\A(?:{THINK})+")
# The parsers that read think tags, each with the marker at which a call ends thinking that was not closed.
_CALL_AFTER_THINKING = {"qwen3": "<tool_call>", "kimi_k2": "<|tool_calls_section_begin|>"}


class Parts(NamedTuple):
    """What a reply holds."""

    thinking: str
    text: str
    calls: list[ToolCall]


class ReplyParser:
    """The parsers for a template's thinking and tool calls, or those that `engine.args` names.

    SGLang parses some calls, and its import takes seconds. So await `load_parsers` before a reply that may have any.
    """

    def __init__(self, template: str, engine_args: Mapping[str, Any]) -> None:
        self.tool_parser: str | None = _named(engine_args, "tool_call_parser") or parser_for(template)
        self._reasoning_parser = _named(engine_args, "reasoning_parser") or _reasoning_parser_for(template)

    @property
    def reads_thinking(self) -> bool:
        return bool(self._reasoning_parser)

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
        if not self._reasoning_parser:
            return "", reply
        # GLM-4.5 writes a new line first, after which SGLang 0.5.23 would take the tag for a part of the thinking.
        reply = _SPACE_BEFORE_THINKING.sub("", reply)
        opened = _OPEN_THINKING.search(prompt_end)
        if self._reasoning_parser in _CALL_AFTER_THINKING and not opened and not reply.startswith(THINK):
            return "", reply  # A tag further on is text, such as an argument of a call.
        if opened and not reply.startswith(THINK):
            reply = opened[0] + reply
        if self._reasoning_parser in _CALL_AFTER_THINKING:
            return split_at_tags(reply, self._reasoning_parser)
        from sglang.srt.parser.reasoning_parser import ReasoningParser

        parser = ReasoningParser(self._reasoning_parser, stream_reasoning=False, force_reasoning=bool(opened) or None)
        thinking, text = parser.parse_non_stream(reply)
        return thinking or "", text or ""


def split_at_tags(reply: str, parser: str) -> tuple[str, str]:
    """As SGLang's parser splits a reply that opens with thinking. Every run needs this, and few need that import."""
    inside = _THINKING_TAGS.sub("", reply)
    thinking, end, text = inside.partition(END_THINK if END_THINK in inside else _CALL_AFTER_THINKING[parser])
    return thinking, text if end == END_THINK else end + text


async def load_parsers() -> None:
    """Imports SGLang's parsers while the loop goes on."""
    if not (loading := _loading()).done():
        await asyncio.shield(asyncio.wrap_future(loading))
    loading.result()


@functools.cache
def _loading() -> Future[dict[str, list[str]]]:
    """On one thread, because several that import a package at once can find it half made."""
    thread = ThreadPoolExecutor(1, "parsers")
    try:
        return thread.submit(_parser_names)
    finally:
        thread.shutdown(wait=False)


def _parser_names() -> dict[str, list[str]]:
    from sglang.srt.parser.reasoning_parser import ReasoningParser

    names = {"tool_call_parser": known_parsers(), "reasoning_parser": list(ReasoningParser.DetectorMap)}
    logging.getLogger("sglang").setLevel(logging.CRITICAL)  # It logs each malformed call, in the model's words.
    return names


def _named(engine_args: Mapping[str, Any], key: str) -> str | None:
    if (name := engine_args.get(key)) in (None, "", "auto"):
        return None
    if name not in (known := _loading().result()[key]):
        raise ConfigError(f"engine.args.{key}={name} is not known. Use one of: {', '.join(known)}.")
    return str(name)


def _reasoning_parser_for(template: str) -> str | None:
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
