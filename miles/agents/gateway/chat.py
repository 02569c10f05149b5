"""From a client's messages to the model's tokens, and from its tokens to a message, as SGLang's own server does it."""

import functools
import json
import logging
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from miles.data import Tokenizer, reply_text
from miles.data.template import ChatTemplate
from miles.data.tokenizer import hidden_tokens
from miles.errors import ConfigError
from miles.sample import Messages

log = logging.getLogger(__name__)

# SGLang 0.5.23 guesses a parser from a template only for models that can think, so not for most of our families.
_TOOL_PARSERS = {"<function=": "qwen3_coder", "<tool_call>": "qwen", "[TOOL_CALLS]": "mistral", "ipython": "llama3"}
_THINK = "<think>"
# SGLang 0.5.23's parsers want exactly this white space beside their markers. Models such as Mistral-Nemo write none.
_IN_TAGS = (re.compile(r"(?<=<tool_call>)\s*(?=\{)|(?<=\})\s*(?=</tool_call>)"), "\n")
_SPACING = {"mistral": (re.compile(r"(?<=\[TOOL_CALLS\])\s*(?=\[\s*\{)"), " "), "qwen": _IN_TAGS, "qwen25": _IN_TAGS}


class Refusal(Exception):
    """A call that gets an error. `code` is OpenAI's word for it."""

    def __init__(self, message: str, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code


@dataclass(frozen=True)
class Question:
    """A call of either API. Messages and tools have OpenAI's form."""

    messages: Messages
    tools: list[dict[str, Any]]
    model: str
    max_tokens: int | None
    stop: list[str]
    stream: bool
    thinking: bool | None = None
    continues: bool = False  # The last message is the start of the reply.
    constrained: bool = False
    wants_usage: bool = False


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool, parsed from the model's reply."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: secrets.token_hex(12))


@dataclass(frozen=True)
class Answer:
    """The model's reply, parsed, for either API to send."""

    text: str
    thinking: str
    tool_calls: list[ToolCall]
    finish: str  # "stop", "length" or "tool_calls".
    stop_sequence: str | None
    input_tokens: int
    output_tokens: int


class Chat:
    """The model's chat template and its parsers for tools and thinking.

    Making one imports SGLang, which takes seconds.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template_args: Mapping[str, Any],
        engine_args: Mapping[str, Any],
        date: str | None = None,
    ) -> None:
        from sglang.srt.function_call.function_call_parser import FunctionCallParser
        from sglang.srt.parser.reasoning_parser import ReasoningParser

        logging.getLogger("sglang").setLevel(logging.CRITICAL)  # It logs each malformed call, in the model's words.
        self._tokenizer, self._template = tokenizer, ChatTemplate(tokenizer, template_args, date)
        template = self._template.source(with_tools=True)
        guess = next((name for marker, name in _TOOL_PARSERS.items() if marker in template), None)
        self._tool_parser = engine_args.get("tool_call_parser") or guess
        self._reasoning_parser = engine_args.get("reasoning_parser") or ("qwen3" if _THINK in template else None)
        for key, name, known in [
            ("tool_call_parser", self._tool_parser, FunctionCallParser.ToolCallParserEnum),
            ("reasoning_parser", self._reasoning_parser, ReasoningParser.DetectorMap),
        ]:
            if name and name not in known:
                raise ConfigError(f"engine.args.{key}={name} cannot serve an agent. Use one of: {', '.join(known)}.")
        self._shows_tools = "tools" in template and bool(self._tool_parser)
        self._warn, self._has_refused = functools.cache(log.warning), False

    def encode(self, question: Question) -> list[int]:
        if question.tools and not self._shows_tools:
            self._warn(
                "The agent offers tools, but the model's chat template has no known form for them, so none is called. "
                "Use another model, or set data.chat_template_args.chat_template and engine.args.tool_call_parser."
            )
        if question.constrained:
            self._warn("The agent asks for a JSON format or a forced tool. Sampling is left free, as it is trained.")
        defaults = {} if question.thinking is None else {"enable_thinking": question.thinking}
        try:
            _tools(question)  # Raises for a schema that the parser could not use.
            messages = list(map(_as_text, question.messages))
            if question.continues:
                text = self._template.render_unfinished(messages, question.tools, defaults)
            else:
                text = self._template.render(messages, question.tools, open_reply=True, defaults=defaults)
            return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        except Refusal:
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            if not self._has_refused:
                self._has_refused = True
                log.warning("The model's chat template refused an agent's messages, so it got an error: %.500s", error)
            raise Refusal(f"The model's chat template refuses these messages: {error}") from None

    def decode(self, question: Question, context: list[int], ids: list[int], *, ended: bool, cut: bool) -> Answer:
        """`ended` says that the last id is the model's end token, and `cut` that the budget ran out."""
        from sglang.srt.function_call.function_call_parser import FunctionCallParser
        from sglang.srt.parser.reasoning_parser import ReasoningParser

        parses_tools = bool(question.tools and self._tool_parser)
        said = ids[: len(ids) - ended]
        # A parser may need any special token, so with one they are taken out afterwards.
        text = self._tokenizer.decode(said) if parses_tools else reply_text(self._tokenizer, said)
        stop = min((each for each in question.stop if each in text), key=text.index, default=None)
        text, thinking, calls = text.partition(stop)[0] if stop else text, None, []
        if self._reasoning_parser:
            is_open = self._tokenizer.decode(context[-8:]).rstrip().endswith(_THINK)
            parser = ReasoningParser(self._reasoning_parser, stream_reasoning=False, force_reasoning=is_open or None)
            thinking, text = parser.parse_non_stream(text)
        if parses_tools:
            try:
                spaced = _spaced(text or "", self._tool_parser)
                rest, found = FunctionCallParser(_tools(question), self._tool_parser).parse_non_stream(spaced)
                calls = [ToolCall(call.name, {**json.loads(call.parameters)}) for call in found]
                text = rest if calls else text
            except Exception:  # A malformed call is the policy's mistake, and reaches the agent as text.
                calls = []
            hidden = hidden_tokens(self._tokenizer)
            for token in (hidden[each] for each in hidden.keys() & said):
                text, thinking = (text or "").replace(token, ""), (thinking or "").replace(token, "")
        finish = "length" if cut else "tool_calls" if calls else "stop"
        return Answer(text or "", thinking or "", calls, finish, stop, len(context), len(ids))


def _spaced(text: str, parser: str | None) -> str:
    if parser not in _SPACING:
        return text
    place, space = _SPACING[parser]
    return place.sub(space, text)


def _tools(question: Question) -> list[Any]:
    from sglang.srt.entrypoints.openai.protocol import Tool

    return [Tool.model_validate(tool) for tool in question.tools]


def _as_text(message: dict[str, Any]) -> dict[str, Any]:
    """A message as the data has them. Parts are joined with spaces, as SGLang's own server joins them."""
    content = message.get("content") or ""
    if isinstance(content, list):
        if others := {part.get("type") for part in content} - {"text"}:
            raise Refusal(f"The model reads only text, and a message holds a part of type {others.pop()}.")
        content = " ".join(part["text"] for part in content)
    given = {key: value for key, value in message.items() if value is not None}
    return given | {"content": content, "role": "system" if message["role"] == "developer" else message["role"]}
