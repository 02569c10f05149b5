"""From a client's messages to the model's tokens, and from its tokens to a message."""

import functools
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from miles.chat.parsing import ReplyParser
from miles.chat.tool_calls import ToolCall, checked_schemas, introduction
from miles.data import Tokenizer, reply_text
from miles.data.forms import END_THINK, THINK, THINKING_FIELDS, Form, thinking_of
from miles.data.template import ChatTemplate
from miles.data.tokenizer import hidden_tokens
from miles.sample import Messages

log = logging.getLogger(__name__)

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # The second is DeepSeek-V3.1's.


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
        self._tokenizer, self._template = tokenizer, ChatTemplate(tokenizer, template_args, date)
        template = self._template.source(with_tools=True)
        self._parser, self._lists_tools = ReplyParser(template, engine_args), "tools" in template
        self._warn, self._has_refused = functools.cache(log.warning), False

    def encode(self, question: Question) -> list[int]:
        if question.constrained:
            self._warn("The agent asks for a JSON format or a forced tool. Sampling is left free, as it is trained.")
        defaults = {} if question.thinking is None else dict.fromkeys(_THINKING_SWITCHES, question.thinking)
        try:
            checked_schemas(question.tools)
            messages = self._messages(question)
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
        parses_tools = bool(question.tools and self._parser.tool_parser)
        said = ids[: len(ids) - ended]
        # A parser may need any special token, so with one they are taken out afterwards.
        reply = self._tokenizer.decode(said) if parses_tools else reply_text(self._tokenizer, said)
        stop = min((each for each in question.stop if each in reply), key=reply.index, default=None)
        thinking, text, calls = self._parser.parse(
            reply.partition(stop)[0] if stop else reply,
            question.tools,
            prompt_end=self._tokenizer.decode(context[-8:]),
            continues=question.continues,
        )
        hidden = hidden_tokens(self._tokenizer)
        for token in (hidden[each] for each in hidden.keys() & said):
            text, thinking = text.replace(token, ""), thinking.replace(token, "")
        finish = "length" if cut else "tool_calls" if calls else "stop"
        return Answer(text, thinking, calls, finish, stop, len(context), len(ids))

    def _messages(self, question: Question) -> Messages:
        form, parser = self._template.form(bool(question.tools)), self._parser.tool_parser
        messages = [_as_sampled(_as_text(message), form) for message in question.messages]
        if not question.tools or (self._lists_tools and parser):
            return messages
        if offer := introduction(parser, question.tools):
            return _with_system_text(messages, offer)
        self._warn(
            "The agent offers tools, but the model's chat template has no known form for them, so none is called. "
            "Use another model, or set data.chat_template_args.chat_template and engine.args.tool_call_parser."
        )
        return messages


def _with_system_text(messages: Messages, text: str) -> Messages:
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]


def _as_sampled(message: dict[str, Any], form: Form) -> dict[str, Any]:
    """For a template that reads thinking in the content, puts it back there with no white space of our own."""
    thinking, content = thinking_of(message), message["content"]
    if form.thinking_field or not thinking or END_THINK in thinking + content:
        return message
    if content and message.get("tool_calls") and form.calls == "in content":
        content = f"\n{content.lstrip()}"  # The parser of such calls strips the text.
    others = {key: value for key, value in message.items() if key not in THINKING_FIELDS}
    return others | {"content": f"{THINK}{thinking}{END_THINK}{content}"}


def _as_text(message: dict[str, Any]) -> dict[str, Any]:
    """A message as the data has them. Parts are joined with spaces, as SGLang's own server joins them."""
    content = message.get("content") or ""
    if isinstance(content, list):
        if others := {part.get("type") for part in content} - {"text"}:
            raise Refusal(f"The model reads only text, and a message holds a part of type {others.pop()}.")
        content = " ".join(part["text"] for part in content)
    given = {key: value for key, value in message.items() if value is not None}
    return given | {"content": content, "role": "system" if message["role"] == "developer" else message["role"]}
