"""Turns one record of a data file into a prompt, a label and metadata."""

import logging
import re
from collections.abc import Callable, Collection
from decimal import Decimal
from typing import Any

import msgspec

from miles.config.inputs import DataConfig, plain_name
from miles.data.image_store import ImageStore
from miles.data.images import TAG, ImageReader
from miles.data.keys import find_name, heads, lookup
from miles.data.layout import ALPACA_FIELDS, CHAT_FIELDS, FieldKeys, find_layout, finds_prompt_by_shape, missing_field
from miles.data.literals import decoded
from miles.data.messages import (
    as_chat,
    as_function,
    as_messages,
    as_reply,
    has_reply,
    is_blank,
    joined,
    read_messages,
    read_prompt,
    read_tools,
    roles_to_keep,
)
from miles.data.problems import MAX_DEPTH, MAX_RECORD_BYTES, TOO_DEEP, TOO_LARGE, BadRecord, quoted
from miles.data.prompt_template import PromptTemplate
from miles.sample import Messages

log = logging.getLogger(__name__)

# Prompt, label, metadata and tools. A plain tuple, because a million are made at start-up.
Example = tuple[str | Messages, Any, dict[str, Any], list[dict[str, Any]] | None]

_ABSENT: Any = object()
_ALL_BUT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[{")
_NOT_PLAIN_TEXT = re.compile(r"\s*+(?:\Z|[\[{(]|array\()")  # Blank, or perhaps messages.


class Fields:
    """Knows which field of a record means what. `check` says why the reward cannot grade a label and its metadata."""

    def __init__(
        self,
        config: DataConfig,
        supervised: bool,
        check: Callable[[Any, dict[str, Any]], str | None] | None = None,
        template_roles: Collection[str] = (),
        images: ImageStore | None = None,
    ) -> None:
        self.images = ImageReader(config, ImageStore() if images is None else images)
        self._config = config
        self.supervised = supervised
        self._check = check
        self._kept_roles = roles_to_keep(template_roles)
        self._template = None if config.prompt_template is None else PromptTemplate(config.prompt_template)
        self._layouts: dict[tuple[str, ...], FieldKeys] = {}
        self._has_warned = False
        self.required = self._template.keys() if self._template else [config.prompt_key]
        self.has_template = self._template is not None
        self.label = config.label_key
        self.had_label = False  # Of the last record. A label that joins the messages is not in its example.
        self.unread: list[str] = []  # The last record's fields that `data.other_fields` kept out of its metadata.

    def example(self, record: Any) -> Example:
        """Takes the record apart: what is left of it becomes the metadata."""
        if type(record) is not dict:
            raise BadRecord(f'a record must be an object, such as {{"{self.required[0]}": ...}}, not {record!r:.40}.')
        names = tuple(record)
        layout = self._layouts.get(names) or self.layout(names)
        images = self._take_images(record, layout.images) if layout.images else None
        if layout.is_flat and not self._template:
            source, label = record.pop(layout.prompt[0]), record.pop(layout.label, None)
            tools = record.pop(layout.tools, None)
            entries = record[layout.metadata] if layout.metadata else None
        else:
            source, label, tools, entries = self._take(record, layout)
        prompt = source
        if type(prompt) is not str or layout.is_chat or _NOT_PLAIN_TEXT.match(prompt):
            prompt = self._read(source, record, layout)
        if layout.reference:
            label = self._reference(prompt, record, layout)
        if type(label) is not str or _NOT_PLAIN_TEXT.match(label):
            label = None if is_blank(label) else self._label(label, record)
        self.had_label = label is not None
        if not layout.is_plain:
            prompt = self._complete(prompt, label, record, layout)
        if tools is not None or layout.functions:
            tools = _tools(tools, source, record, layout)
        if not self._config.other_fields:
            self.unread = [name for name in record if name != layout.metadata]
            record = {name: value for name, value in record.items() if name == layout.metadata}
        if layout.metadata and type(entries := decoded(entries or {})) is dict:
            record.pop(layout.metadata, None)
            record.update(entries)
        if tools:
            record["tools"] = tools
        if self.supervised:
            prompt, label = self._with_reply(prompt, label, record)
        if layout.images or type(prompt) is not str or TAG in prompt:
            prompt = self.images.marked(prompt, images)
        return prompt, label, record, tools

    def layout(self, names: tuple[str, ...]) -> FieldKeys:
        if names in self._layouts:
            return self._layouts[names]
        wanted = self._template.keys(names) if self._template else self.required
        layout = find_layout(self._config, wanted, names, self.supervised)
        if len(self._layouts) < 1024:
            self._layouts[names] = layout
        return layout

    def count_known(self, cells: list[str]) -> int:
        """How many of a table's cells name a field that is looked for, as those of its header do."""
        names = set(map(plain_name, cells))
        wanted = {plain_name(head) for key in (*self.required, self.label) for head in heads(key)}
        if finds_prompt_by_shape(self._config) and names.intersection([*CHAT_FIELDS, "instruction"]):
            wanted.update(CHAT_FIELDS, ALPACA_FIELDS)
        return len(names & wanted)

    def is_compared(self, record: dict[str, Any]) -> bool:
        """Whether the label goes to a reward that cannot do without one, which is a built-in comparison.

        That needs the label as an answer. A plug-in gets it as the file has it, and may read it in its own way.
        """
        return not self.supervised and (self._check is None or bool(self._check(None, record)))

    def _take(self, record: dict[str, Any], layout: FieldKeys) -> tuple[Any, Any, Any, Any]:
        """The prompt, label, tools and metadata. The fields of a template, or on a path, stay in the record."""
        values = [lookup(record, key, _ABSENT) for key in layout.prompt]
        for key, value in zip(layout.prompt, values, strict=True):
            if value is _ABSENT and not self._template:
                raise missing_field(self._config, key, record)
        label = lookup(record, layout.label) if layout.label else None
        tools = lookup(record, layout.tools) if layout.tools else None
        entries = lookup(record, layout.metadata) if layout.metadata else None
        for taken in (layout.label, layout.tools) if self._template else (layout.label, layout.tools, *layout.prompt):
            record.pop(taken, None)  # type: ignore[arg-type]
        if not self._template:
            return values[0], label, tools, entries
        if layout.unused_input and not self._has_warned and not is_blank(record[layout.unused_input]):
            log.warning("data.prompt_template has the instruction, but leaves out {%s}.", layout.unused_input)
            self._has_warned = True
        return self._template.fill(layout.prompt, [None if v is _ABSENT else v for v in values]), label, tools, entries

    def _take_images(self, record: dict[str, Any], key: str) -> Any:
        """Bytes must not stay in the metadata, which every sample has a copy of."""
        images = lookup(record, key)
        parent, _, name = ("", "", key) if key in record else key.rpartition(".")
        if self.images.can_see and type(holder := lookup(record, parent) if parent else record) is dict:
            is_filled_in = self._template and find_name(name, self.required)
            holder.pop(None if is_filled_in else find_name(name, holder), None)
        return images

    def _read(self, source: Any, record: dict[str, Any], layout: FieldKeys) -> str | Messages:
        other_half = layout.instruction or layout.input
        if other_half and is_blank(source) and not is_blank(record[other_half]):
            return ""
        if layout.is_chat and type(source := decoded(source)) is str and source.strip():
            name = layout.prompt[0]
            raise BadRecord(
                f'"{name}" is not a list of messages. If its text is the prompt, set data.prompt_key={name}.'
            )
        return read_prompt(source, self.supervised, self._kept_roles)

    def _reference(self, prompt: str | Messages, record: dict[str, Any], layout: FieldKeys) -> Any:
        """What stands for the label in a well-known shape."""
        value = lookup(record, layout.reference or "")
        if not self.supervised:
            return value if layout.is_found_by_shape or self.is_compared(record) else None
        is_answered = not isinstance(prompt, str) and prompt[-1]["role"] == "assistant"
        return None if is_answered and not as_reply(value) else value

    def _label(self, label: Any, record: dict[str, Any]) -> Any:
        if type(label) in (int, float):
            return label
        if type(label) is Decimal and self.is_compared(record):  # Its closing zeros are those of its column's type.
            return f"{label:f}".rstrip("0").rstrip(".") if "." in f"{label:f}" else f"{label:f}"
        if (turns := as_reply(label)) and self.is_compared(record):
            replies = [message["content"] for message in self._label_messages(turns) if message["role"] == "assistant"]
            return replies[-1] if replies and replies[-1].strip() else None
        return msgspec.to_builtins(label, enc_hook=str) if self.supervised else label

    def _label_messages(self, turns: list[Any]) -> Messages:
        try:
            return read_messages(turns, self.supervised, self._kept_roles)
        except BadRecord as problem:
            raise BadRecord(f"in the label, {problem}") from None

    def _complete(
        self, prompt: str | Messages, label: Any, record: dict[str, Any], layout: FieldKeys
    ) -> str | Messages:
        """Adds the parts of the prompt that have fields of their own."""
        if layout.chat and label is None and not has_reply(as_messages(prompt)) and as_chat(record[layout.chat]):
            prompt = read_prompt(record[layout.chat], self.supervised, self._kept_roles)
        if isinstance(prompt, str) and (layout.instruction or layout.input):
            halves = (
                (record[layout.instruction], prompt) if layout.instruction else (prompt, record[layout.input or ""])
            )
            prompt = _alpaca_turn(*halves)
        if layout.history and (earlier := _history(record[layout.history], self.supervised)):
            messages = as_messages(prompt)
            system = messages[:1] if messages[0]["role"] == "system" and len(messages) > 1 else []
            prompt = system + joined(earlier, messages[len(system) :])
        if layout.system and type(text := record[layout.system]) is str and text.strip():
            prompt = _with_system(prompt, text, layout.system)
        return prompt

    def _with_reply(self, prompt: str | Messages, label: Any, others: dict[str, Any]) -> tuple[str | Messages, Any]:
        if label is not None and (turns := as_reply(label)):
            prompt, label = joined(as_messages(prompt), self._label_messages(turns)), None
        messages = as_messages(prompt)
        if (label is not None and messages[-1]["role"] != "assistant") or has_reply(messages):
            return prompt, label
        if any(message["role"] == "assistant" for message in messages):
            raise BadRecord(
                "every assistant turn is empty or marked as not to be learned. Give one to learn, or remove the record."
            )
        names = quoted([*others, *self.unread])
        raise BadRecord(
            f"there is no assistant turn or label to learn from (the other fields: {names}). "
            "Add one, or set data.label_key."
        )


def check_limits(encoded: bytes, example: Example) -> None:
    if len(encoded) > MAX_RECORD_BYTES:
        raise BadRecord(TOO_LARGE)
    if len(encoded.translate(None, _ALL_BUT_BRACKETS)) <= MAX_DEPTH:
        return
    level = [example[0], example[1], *example[2].values()]
    for _ in range(MAX_DEPTH):
        nested = [value for value in level if type(value) in (dict, list)]
        if not nested:
            return
        level = [inner for value in nested for inner in (value.values() if type(value) is dict else value)]
    raise BadRecord(TOO_DEEP)


def _tools(value: Any, source: Any, record: dict[str, Any], layout: FieldKeys) -> list[dict[str, Any]] | None:
    """ShareGPT's `tools` and OpenAI's older `functions` hold bare schemas."""
    if tools := read_tools(value):
        is_sharegpt = (turns := as_chat(source)) and "role" not in turns[0]
        return list(map(as_function, tools)) if is_sharegpt else tools
    functions = decoded(record[layout.functions]) if layout.functions else None
    if type(functions) is list and all(type(each) is dict and "name" in each for each in functions):
        return list(map(as_function, functions)) or None
    return None


def _alpaca_turn(instruction: Any, input_: Any) -> str:
    if type(instruction) is type(input_) is str and input_.strip() and input_.startswith(f"{instruction}\n"):
        return input_  # It is the whole turn already.
    halves = (half for half in (instruction, input_) if not is_blank(half))
    return "\n\n".join(half if type(half) is str else msgspec.json.encode(half).decode() for half in halves)


def _history(value: Any, supervised: bool) -> Messages:
    """Earlier turns, as messages or as pairs of a question and its reply. A history of another form is not a chat's."""
    value = decoded(value)
    if turns := as_chat(value):
        return read_messages(turns, supervised)
    if type(value) is not list or not all(type(pair) is list and list(map(type, pair)) == [str, str] for pair in value):
        return []
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in value for role, text in zip(roles, pair, strict=True)]


def _with_system(prompt: str | Messages, text: str, name: str) -> str | Messages:
    messages = as_messages(prompt)
    own = [message["content"] for message in messages if message["role"] == "system"]
    if any(text.strip() in content for content in own or [messages[0]["content"]]):
        return prompt
    if own:
        raise BadRecord(
            f'the "{name}" field and the prompt\'s own system message differ. Keep one, or rename the field.'
        )
    return [{"role": "system", "content": text}, *messages]
