"""A chat template as a run uses it: with its variables and its date, on messages in the form that it reads."""

import contextlib
import datetime
import functools
import json
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from miles.config.inputs import DataConfig
from miles.data.forms import END_THINK, THINK, THINKING_FIELDS, Form, Tools, with_thinking
from miles.data.image_parts import has_placeholder, with_image_parts, without_placeholders
from miles.data.probes import ARGUMENT, ASK, ASK_AGAIN, CALLING, MARK, REPLY, RESULT, TOOLS, find_form, mark
from miles.data.tokenizer import Tokenizer, tags
from miles.errors import ConfigError
from miles.plugins import shared_config
from miles.sample import Messages

log = logging.getLogger(__name__)

# With this one, a plug-in renders the prompts, and miles only needs to measure them.
BARE_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"

_OWN_ARGUMENTS = {"conversation", "messages", "tokenize", "add_generation_prompt", "continue_final_message"}
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(?:end)?generation\s*[-+]?%\}")  # transformers' own addition to Jinja.
_SPLIT_AT = re.compile(r"""\.r?(?:split|partition)\(\s*['"]([^'"\\]{3,40})['"]""")
_ROLE_TEST = re.compile(r"""role['"\]]{0,2}\s*(?:==|in)\s*(?:[\[(]([^\])]*)|['"]([^'"]*))""")
_THINKING_TAG = re.compile(r"[<\[◁][^\s<>\[\]'\"]*(?:think|thought|reason)[^\s<>\[\]'\"]*[>\]▷]", re.IGNORECASE)
# Inside a tag, this hides it from the template. Before thinking, it takes the place of the template's empty block.
_DISGUISE, _OWN_THINKING = mark(999_998), mark(999_999)
_EMPTY_BLOCK = re.compile(rf"(?:(?:{THINK}\s*)?{END_THINK}\s*)?{_OWN_THINKING}")


class ChatTemplate:
    """A model's chat template, for the data and for the agents' gateway. If `supervised`, chats end in a reply."""

    def __init__(
        self, tokenizer: Tokenizer, arguments: Mapping[str, Any], date: str | None = None, supervised: bool = False
    ) -> None:
        if not (tokenizer.chat_template or arguments.get("chat_template")):
            raise ConfigError(
                "The model has no chat template. Set data.apply_chat_template=false to send the prompts as they are."
            )
        if taken := _OWN_ARGUMENTS.intersection(arguments):
            raise ConfigError(f"data.chat_template_args cannot set {', '.join(sorted(taken))}. Remove it.")
        self.tokenizer, self.arguments, self._supervised = tokenizer, dict(arguments), supervised
        self._midnight = datetime.datetime.combine(_parse_date(date or _today()), datetime.time())
        self._forms: dict[bool, Form] = {}
        self.is_bare = arguments.get("chat_template") == BARE_TEMPLATE

    def source(self, with_tools: bool) -> str:
        """A model may have a template of its own for chats with tools."""
        try:
            return str(
                self.tokenizer.get_chat_template(self.arguments.get("chat_template"), [] if with_tools else None)
            )
        except ValueError as error:
            raise ConfigError(f"model.path: {error} Set data.chat_template_args.chat_template.") from None

    def form(self, with_tools: bool) -> Form:
        if with_tools not in self._forms:
            self._forms[with_tools] = find_form(self._attempt, self.source(with_tools), with_tools, self._supervised)
        return self._forms[with_tools]

    def render(
        self,
        messages: Messages,
        tools: Tools | None,
        *,
        open_reply: bool,
        whole: Collection[int] = (),
        defaults: Mapping[str, Any] | None = None,
    ) -> str:
        """The messages at the positions `whole` keep the thinking that the template would cut. It may raise anything.

        `defaults` are variables that the run's own take precedence over.
        """
        tools = tools or self.arguments.get("tools")
        form = self.form(bool(tools))
        if whole:
            messages = [
                self._disguised(each, form) if number in whole else each for number, each in enumerate(messages)
            ]
        text = self._apply(form, messages, tools, open_reply, defaults)
        return _EMPTY_BLOCK.sub("", text).replace(_DISGUISE, "") if whole else text

    def render_unfinished(
        self, messages: Messages, tools: Tools | None, defaults: Mapping[str, Any] | None = None
    ) -> str:
        """The chat up to the end of the last message's text, for the model to go on from."""
        tools = tools or self.arguments.get("tools")
        form = self.form(bool(tools))
        begun = with_thinking(messages[-1], form.thinking_spaces)
        has_own_notation = form.thinking_field and END_THINK not in self.cuts
        if THINK not in (messages[-1]["content"] if has_own_notation else begun):
            return self._apply(form, messages, tools, False, defaults, continue_final_message=True)
        opening = self.render(messages[:-1], tools, open_reply=True, defaults=defaults)
        if begun.startswith(THINK) and opening.rstrip().endswith(THINK):
            opening = opening.rstrip().removesuffix(THINK)
        return opening + begun

    @functools.cached_property
    def variables(self) -> frozenset[str] | None:
        """The names that the template reads. None if it is not valid Jinja, which rendering will report."""
        import jinja2
        import jinja2.meta

        parse = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse
        try:
            trees = [parse(_GENERATION_TAG.sub("", source)) for source in self._sources]
            return frozenset().union(*map(jinja2.meta.find_undeclared_variables, trees))
        except jinja2.TemplateError:
            return None

    @functools.cached_property
    def cuts(self) -> tuple[str, ...]:
        """The tags at which the template may cut a message's text, such as `</think>`. The longest come first."""
        found = {tag for source in self._sources for each in (_SPLIT_AT, _THINKING_TAG) for tag in each.findall(source)}
        return tuple(sorted(found, key=lambda tag: (-len(tag), tag)))

    @functools.cached_property
    def roles(self) -> frozenset[str]:
        """The roles that the template tests for. Where the user's has a token, as in GLM-4, so have the others."""
        tests = ("".join(test) for source in self._sources for test in _ROLE_TEST.findall(source))
        named = {role for test in tests for role in re.findall(r"\w+", test)}
        tokens = (re.fullmatch(r"<\|(\w+)\|>", each.content) for each in self.tokenizer.added_tokens_decoder.values())
        with_token = {token[1] for token in tokens if token}
        return frozenset(named | with_token if "user" in with_token else named)

    @functools.cached_property
    def end_ids(self) -> tuple[int, ...]:
        """The added tokens with which the template ends an assistant's turn, with or without a tool call."""
        ends = (self.end_id(calls=calls, is_last=is_last) for is_last in (True, False) for calls in (False, True))
        return tuple(dict.fromkeys(end for end in ends if end is not None))

    def end_id(self, *, calls: bool, is_last: bool) -> int | None:
        """The added token after an assistant's turn. GLM has one only where the next turn begins, and OLMo 3 two."""
        chat = [ASK, CALLING, RESULT] if calls else [ASK, REPLY, ASK_AGAIN]
        last_words, tools = (ARGUMENT, TOOLS) if calls else (REPLY["content"], None)
        marker = self.first_marker(self.after(chat[:2] if is_last else chat, last_words, tools=tools))
        return marker[0] if marker else None

    def after(
        self, messages: Messages, text: str | None = None, *, tools: Tools | None = None, open_reply: bool = False
    ) -> str:
        """What the template writes after a probe's `text`, up to the next mark. By default, after the last mark."""
        rendered = self._try(messages, tools, open_reply=open_reply)
        if text:
            return MARK.split(rendered.partition(text)[2])[0]
        return MARK.split(rendered)[-1] if MARK.search(rendered) else ""

    def first_marker(self, text: str) -> tuple[int, int] | None:
        """The id and the position of the first added token in `text` that is no tag of a reply."""
        kept = tags(self.tokenizer)
        added = ((number, token.content) for number, token in self.tokenizer.added_tokens_decoder.items())
        found = [
            (text.index(token), -len(token), number)
            for number, token in added
            if token in text and token.strip() and number not in kept
        ]
        return (min(found)[2], min(found)[0]) if found else None

    @property
    def _sources(self) -> set[str]:
        return {self.source(False), self.source(True)}

    def _try(self, messages: Messages, tools: Tools | None, *, open_reply: bool) -> str:
        return self._attempt(self.form(bool(tools)), messages, tools, open_reply) or ""

    def _attempt(self, form: Form, messages: Messages, tools: Tools | None, open_reply: bool) -> str | None:
        with contextlib.suppress(Exception):  # A template is a program, and can raise anything.
            return self._apply(form, messages, tools, open_reply, None)
        return None

    def _apply(
        self,
        form: Form,
        messages: Messages,
        tools: Tools | None,
        open_reply: bool,
        defaults: Mapping[str, Any] | None,
        **options: Any,
    ) -> str:
        # A variable of this name hides transformers' function, which reads the clock.
        options |= {"strftime_now": self._midnight.strftime, **(defaults or {}), **self.arguments}
        options["tools"] = form.schemas(tools) if tools else None
        prepared = form.messages(messages)
        has_images = any("<image:" in str(each["content"]) for each in messages) and self._has_image_parts
        text = self.tokenizer.apply_chat_template(
            list(map(with_image_parts, prepared)) if has_images else prepared,
            tokenize=False,
            add_generation_prompt=open_reply,
            **options,
        )
        return without_placeholders(text) if has_images else str(text)

    @functools.cached_property
    def _has_image_parts(self) -> bool:
        """If not, an image's mark goes through the template as text."""
        return has_placeholder(self._attempt(Form(), [ASK | {"content": [{"type": "image"}]}], None, True) or "")

    def _disguised(self, message: dict[str, Any], form: Form) -> dict[str, Any]:
        content = with_thinking(message, form.thinking_spaces)
        if message["role"] == "assistant" and END_THINK in content and THINK not in content:
            content = THINK + form.thinking_spaces[0] + content  # It was sampled after a prompt that opened the block.
        if message["role"] == "assistant" and content.lstrip().startswith(THINK):
            content = _OWN_THINKING + content.lstrip()
        for tag in self.cuts:
            content = content.replace(tag, tag[0] + _DISGUISE + tag[1:])
        return {key: value for key, value in message.items() if key not in THINKING_FIELDS} | {"content": content}


def chat_template(config: DataConfig, tokenizer: Tokenizer, supervised: bool = False) -> ChatTemplate | None:
    """The run's template, or None if its prompts go to the model as they are."""
    if config.apply_chat_template:
        return ChatTemplate(tokenizer, config.chat_template_args, config.template_date, supervised)
    if config.system_prompt or config.chat_template_args:
        raise ConfigError("data.system_prompt and data.chat_template_args need data.apply_chat_template=true.")
    return None


def running_template(tokenizer: Tokenizer, arguments: Mapping[str, Any]) -> ChatTemplate:
    """For a plug-in: the template with its variables, and with the run's date if there is a run."""
    date = shared_config().get("data", {}).get("template_date")
    return _known_template(tokenizer, json.dumps(arguments), date)


@functools.lru_cache(maxsize=8)
def _known_template(tokenizer: Tokenizer, arguments: str, date: str | None) -> ChatTemplate:
    """Finding a template's form takes some dozens of renderings."""
    return ChatTemplate(tokenizer, json.loads(arguments), date)


def template_date(config: DataConfig, tokenizer: Tokenizer) -> str | None:
    """The one that is set, or else today's if a template shows a date. Agents and plug-ins may use the model's own."""
    shows_date = "strftime_now" in f"{tokenizer.chat_template} {config.chat_template_args.get('chat_template')}"
    return config.template_date or (_today() if shows_date else None)


def unused_variables(config: DataConfig, tokenizer: Tokenizer) -> str | None:
    """A warning of the variables that the template never reads, if there are any."""
    template = chat_template(config, tokenizer)
    if template is None or template.variables is None:
        return None
    if not (unused := sorted(config.chat_template_args.keys() - template.variables - {"chat_template"})):
        return None
    given = {"messages", "tools", "add_generation_prompt", "strftime_now", "raise_exception"}
    known = sorted(template.variables - given - tokenizer.special_tokens_map.keys())
    return (
        f"data.chat_template_args: the chat template never reads {', '.join(unused)}, so that has no effect. "
        f"Its variables: {', '.join(known) or 'none'}."
    )


def _today() -> str:
    return datetime.datetime.now(datetime.UTC).date().isoformat()


def _parse_date(text: str) -> datetime.date:
    try:
        return datetime.date.fromisoformat(text)
    except ValueError:
        raise ConfigError(f"data.template_date={text} is not a date. Write it as YYYY-MM-DD.") from None
