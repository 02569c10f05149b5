"""From messages to the model's tokens, and from its tokens to a message."""

import copy
import functools
import itertools
import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from miles.chat.literal import LiteralText, Remembered
from miles.chat.parsing import ReplyParser
from miles.chat.tool_calls import checked_schemas, introduction
from miles.chat.turn import ToolCall
from miles.data import Tokenizer, reply_text
from miles.data.forms import END_THINK, THINK, THINKING_FIELDS, Form, Tools, thinking_of
from miles.data.offer import with_system_text
from miles.data.probes import ASK, CALLING, RESULT, TOOLS
from miles.data.template import ChatTemplate
from miles.data.template_lookups import quicken
from miles.data.tokenizer import hidden_tokens
from miles.image import MARK, Image
from miles.models.vision.places import expanded
from miles.models.vision.tower import Tower
from miles.sample import Messages

log = logging.getLogger(__name__)

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # The second is DeepSeek-V3.1's.
_EFFORT = "reasoning_effort"
_PROMPT_END = 8  # Tokens in which a template may open the thinking.
_PLAIN_FORM = Form(thinking_field=THINKING_FIELDS[0])
OTHER_TEMPLATE = "Use another model, or set data.chat_template_args.chat_template and engine.args.tool_call_parser."


class Refusal(Exception):
    """A call that gets an error. `code` is OpenAI's word for it, and `param` the field at fault."""

    def __init__(self, message: str, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


@dataclass(frozen=True)
class Question:
    """A call of any API, or an episode's turn. Messages and tools have OpenAI's form."""

    messages: Messages
    tools: list[dict[str, Any]]
    model: str = ""
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    stream: bool = False
    thinking: bool | None = None
    continues: bool = False  # The last message is the start of the reply.
    effort: str | None = None  # Of thinking, for a template that has such a setting.
    demands: str = ""  # What the reply must be, in words for the system message.
    constrained: bool = False  # The client expects sampling to enforce them.
    one_call: bool = False  # Tool calls after the first are not passed on.


@dataclass(frozen=True)
class Answer:
    """The model's reply, parsed, for any API to send."""

    text: str
    thinking: str
    tool_calls: list[ToolCall]
    finish: str  # "stop", "length" or "tool_calls".
    stop_sequence: str | None
    input_tokens: int
    output_tokens: int
    logprobs: list[tuple[str, float]] = field(default_factory=list)  # With each token's text, if they are asked for.

    @property
    def message(self) -> dict[str, Any]:
        """The reply for a chat's history, with its white space."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.thinking:
            message[THINKING_FIELDS[0]] = self.thinking
        for call in self.tool_calls:
            function = {"name": call.name, "arguments": copy.deepcopy(call.arguments)}
            message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
        return message


class Chat:
    """The model's chat template and its parsers for tools and thinking. Await `load_parsers` before using tools."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template_args: Mapping[str, Any],
        engine_args: Mapping[str, Any],
        date: str | None = None,
        tower: Tower | None = None,
    ) -> None:
        self.tower = tower
        self._tokenizer, self._template = tokenizer, ChatTemplate(tokenizer, template_args, date)
        template = self._template.source(with_tools=True)
        self._parser, self._lists_tools = ReplyParser(template, engine_args), "tools" in template
        self._warn, self._has_refused = functools.cache(log.warning), False

    @functools.cached_property
    def literal(self) -> LiteralText:
        return LiteralText(self._tokenizer, self._template.source(with_tools=True))

    @property
    def offers_tools(self) -> bool:
        """Whether the model is told of tools, and its calls can be read."""
        return bool(self._parser.tool_parser and (self._lists_tools or self.introduction(TOOLS)))

    @functools.cached_property
    def shows_results(self) -> bool:
        """Whether the template has a place for a tool's message."""
        try:
            return RESULT["content"] in self._template.render([ASK, CALLING, RESULT], TOOLS, open_reply=True)
        except Exception:  # A template is a program, and can raise anything.
            return False

    def introduction(self, tools: Tools) -> str | None:
        """System text that offers the tools, if the template needs that."""
        return None if self._lists_tools else introduction(self._parser.tool_parser, tools)

    def encode(self, question: Question, remembered: Remembered | None = None) -> list[int]:
        return self.tokens(self.render(question), {}, remembered=remembered)

    def tokens(
        self,
        parts: Sequence[str],
        images: Mapping[str, Image],
        after: int | None = None,
        remembered: Remembered | None = None,
    ) -> list[int]:
        """Of what `render` gave, with the tokens of the `images` that it has marks of. Raises BadImage."""
        if images and (tower := self.tower):
            sizes = {mark: image.size for mark, image in images.items()}
            parts = [expanded(tower, part, sizes.get) for part in parts]
        return self.literal.encode(parts, after, remembered)

    def render(self, question: Question, as_text: Collection[int] = ()) -> list[str]:
        """The chat, in parts for `literal.encode`.

        Tools' messages cannot become control tokens, and nor can those at the positions `as_text`.
        """
        if question.constrained:
            self._warn(
                "The agent asks for a JSON format or a forced tool. The model is told so, "
                "and its sampling is left free, as it is trained."
            )
        defaults = self._variables(question)
        try:
            if question.tools:
                checked_schemas(question.tools)
            messages = self._messages(question, as_text)
            quicken(self._template.source(bool(question.tools)))
            if question.continues:
                return self.literal.parts(self._template.render_unfinished(messages, question.tools, defaults))
            whole = [number for number, message in enumerate(messages) if self._may_be_cut(message)]
            text = self._template.render(messages, question.tools, open_reply=True, whole=whole, defaults=defaults)
            return self.literal.parts(text)
        except Refusal:
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            if not self._has_refused:
                self._has_refused = True
                log.warning("The model's chat template refused an agent's or an episode's messages: %.500s", error)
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
            prompt_end=self._tokenizer.decode(context[-_PROMPT_END:]),
            continues=question.continues,
        )
        hidden = hidden_tokens(self._tokenizer)
        for token in (hidden[each] for each in hidden.keys() & said):
            text, thinking = text.replace(token, ""), thinking.replace(token, "")
        calls = calls[:1] if question.one_call else calls
        finish = "length" if cut else "tool_calls" if calls else "stop"
        return Answer(text, thinking, calls, finish, stop, len(context), len(ids))

    def read(self, reply: str, context: list[int]) -> Answer:
        """A reply that is text already, to a prompt with no tools."""
        prompt_end = self._tokenizer.decode(context[-_PROMPT_END:]) if self._parser.reads_thinking else ""
        thinking, text, _ = self._parser.parse(reply, [], prompt_end=prompt_end, continues=False)
        return Answer(text, thinking, [], "stop", None, len(context), 0)

    def _variables(self, question: Question) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if question.thinking is not None:
            variables |= dict.fromkeys(_THINKING_SWITCHES, question.thinking)
        if question.effort and _EFFORT in (self._template.variables or ()):
            variables[_EFFORT] = question.effort
        elif question.effort:
            self._warn(f"The agent sets an effort, which is not applied. The model's chat template has no {_EFFORT}.")
        return variables

    def _messages(self, question: Question, as_text: Collection[int]) -> Messages:
        form = self._template.form(bool(question.tools))
        messages = [_as_sampled(_as_text(message), form) for message in question.messages]
        for number, message in enumerate(messages):
            if number in as_text or message["role"] == "tool":
                messages[number] = self.literal.marked(message)
        if question.tools and not self.offers_tools:
            self._warn(
                "Tools are offered, but the model's chat template has no known form for them, so none is called. "
                f"{OTHER_TEMPLATE}"
            )
        offer = self.introduction(question.tools) if question.tools else None
        added = "\n\n".join(filter(None, [offer, question.demands]))
        return with_system_text(messages, added) if added else messages

    def _may_be_cut(self, message: dict[str, Any]) -> bool:
        """Some templates cut every message at `</think>`, and not only the model's."""
        return message["role"] != "assistant" and any(tag in message["content"] for tag in self._template.cuts)


def plain_history(messages: Messages) -> Messages:
    """A client's messages in the form that rewards read: text as content, and arguments as objects."""
    return list(map(trimmed, _PLAIN_FORM.messages(list(map(_as_text, messages)))))


def trimmed(message: dict[str, Any]) -> dict[str, Any]:
    """An assistant's message without the white space that parts its thinking, its text and its calls."""
    texts = ("content", THINKING_FIELDS[0]) if message["role"] == "assistant" else ()
    return message | {name: message[name].strip() for name in texts if isinstance(message.get(name), str)}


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
    """A message as the data has them. Texts are joined with spaces, as SGLang's own server joins them."""
    content = message.get("content") or ""
    if isinstance(content, list):
        if others := {part.get("type") for part in content} - {"text"}:
            raise Refusal(f"The model reads only text, and a message holds a part of type {others.pop()}.")
        runs = itertools.groupby((part["text"] for part in content), lambda text: bool(MARK.fullmatch(text)))
        content = "".join(("" if are_images else " ").join(texts) for are_images, texts in runs)
    given = {key: value for key, value in message.items() if value is not None}
    return given | {"content": content, "role": "system" if message["role"] == "developer" else message["role"]}
