"""From a client's messages to the model's tokens, and from its tokens to a message, as SGLang's own server does it."""

import functools
import json
import logging
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from miles.data import Tokenizer
from miles.errors import ConfigError
from miles.sample import Messages

log = logging.getLogger(__name__)

# SGLang 0.5.23 guesses a parser from a template only for models that can think, so not for most of our families.
_TOOL_PARSERS = {"<function=": "qwen3_coder", "<tool_call>": "qwen", "[TOOL_CALLS]": "mistral", "ipython": "llama3"}
_THINK = "<think>"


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
    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: secrets.token_hex(12))


@dataclass(frozen=True)
class Answer:
    text: str
    thinking: str
    tool_calls: list[ToolCall]
    finish: str  # "stop", "length" or "tool_calls".
    stop_sequence: str | None
    input_tokens: int
    output_tokens: int


class Chat:
    """Making one imports SGLang, which takes seconds."""

    def __init__(self, tokenizer: Tokenizer, template_args: Mapping[str, Any], engine_args: Mapping[str, Any]) -> None:
        from sglang.srt.function_call.function_call_parser import FunctionCallParser
        from sglang.srt.parser.reasoning_parser import ReasoningParser

        logging.getLogger("sglang").setLevel(logging.CRITICAL)  # It logs each malformed call, in the model's words.
        self._tokenizer, self._arguments = tokenizer, dict(template_args)
        template = tokenizer.get_chat_template(self._arguments.get("chat_template"), tools=[])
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
        self._id_length = 9 if self._tool_parser == "mistral" else None  # Its templates refuse any other.
        self._warn, self._has_refused = functools.cache(log.warning), False

    def encode(self, question: Question) -> list[int]:
        if question.tools and not self._shows_tools:
            self._warn(
                "The agent offers tools, but the model's chat template has no known form for them, so none is called. "
                "Use another model, or set data.chat_template_args.chat_template and engine.args.tool_call_parser."
            )
        if question.constrained:
            self._warn("The agent asks for a JSON format or a forced tool. Sampling is left free, as it is trained.")
        arguments = {} if question.thinking is None else {"enable_thinking": question.thinking}
        try:
            text = self._tokenizer.apply_chat_template(
                [_for_template(message, self._id_length) for message in question.messages],
                tools=[tool.model_dump() for tool in _tools(question)] or None,
                tokenize=False,
                add_generation_prompt=not question.continues,
                continue_final_message=question.continues,
                **arguments | self._arguments,
            )
            return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
        except Refusal:
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            self._warn_once_of_refusal(error)
            raise Refusal(f"The model's chat template refuses these messages: {error}") from None

    def _warn_once_of_refusal(self, error: Exception) -> None:
        if not self._has_refused:
            self._has_refused = True
            log.warning("The model's chat template refused an agent's messages, so it got an error: %.500s", error)

    def decode(self, question: Question, context: list[int], ids: list[int], *, ended: bool, cut: bool) -> Answer:
        """`ended` says that the last id is the model's end token, and `cut` that the budget ran out."""
        from sglang.srt.function_call.function_call_parser import FunctionCallParser
        from sglang.srt.parser.reasoning_parser import ReasoningParser

        parses_tools = bool(question.tools and self._tool_parser)
        text = self._tokenizer.decode(ids[: len(ids) - ended], skip_special_tokens=not parses_tools)
        stop = min((each for each in question.stop if each in text), key=text.index, default=None)
        text, thinking, calls = text.partition(stop)[0] if stop else text, None, []
        if self._reasoning_parser:
            is_open = self._tokenizer.decode(context[-8:]).rstrip().endswith(_THINK)
            parser = ReasoningParser(self._reasoning_parser, stream_reasoning=False, force_reasoning=is_open or None)
            thinking, text = parser.parse_non_stream(text)
        if parses_tools:
            try:
                rest, found = FunctionCallParser(_tools(question), self._tool_parser).parse_non_stream(text or "")
                calls = [ToolCall(call.name, {**json.loads(call.parameters)}) for call in found]
                text = rest if calls else text
            except Exception:  # A malformed call is the policy's mistake, and reaches the agent as text.
                calls = []
        finish = "length" if cut else "tool_calls" if calls else "stop"
        return Answer(text or "", thinking or "", calls, finish, stop, len(context), len(ids))


def _tools(question: Question) -> list[Any]:
    from sglang.srt.entrypoints.openai.protocol import Tool

    return [Tool.model_validate(tool) for tool in question.tools]


def _for_template(message: dict[str, Any], id_length: int | None) -> dict[str, Any]:
    from sglang.srt.parser.jinja_template_utils import process_content_for_template_format

    content = message.get("content") or ""
    if isinstance(content, list) and (others := {part.get("type") for part in content} - {"text"}):
        raise Refusal(f"The model reads only text, and a message holds a part of type {others.pop()}.")
    message = message | {"content": content, "role": "system" if message["role"] == "developer" else message["role"]}
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [call | {"function": _with_arguments(call["function"])} for call in calls]
    for holder, name in [(message, "tool_call_id"), *((call, "id") for call in message.get("tool_calls", []))]:
        if id_length and holder.get(name):
            holder[name] = holder[name][-id_length:]
    return dict(process_content_for_template_format(message, "string", [], [], [], []))


def _with_arguments(function: dict[str, Any]) -> dict[str, Any]:
    """Templates expect an object, where OpenAI's API has its JSON."""
    arguments = function.get("arguments") or {}
    return function | {"arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}
