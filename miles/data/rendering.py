"""From a prompt to the text and the ids that the model sees."""

import json
import os
from typing import Any

from miles.config.inputs import DataConfig
from miles.data.records import BadRecord, Example
from miles.data.tokenizer import Tokenizer
from miles.errors import ConfigError
from miles.sample import Messages

_PLACEHOLDER = "MILES0REPLY0PLACEHOLDER"
_OWN_ARGUMENTS = {"conversation", "messages", "tokenize", "add_generation_prompt"}


class Renderer:
    """Applies the system prompt, the chat template and the tokenizer. If `supervised`, the replies are included."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer, supervised: bool) -> None:
        self.tokenizer = tokenizer
        self.supervised = supervised
        self._chat = config.apply_chat_template
        self._system = config.system_prompt
        self._arguments = dict(config.chat_template_args)
        if self._chat and not (tokenizer.chat_template or self._arguments.get("chat_template")):
            raise ConfigError(
                "The model has no chat template. Set data.apply_chat_template=false to send the prompts as they are."
            )
        if not self._chat and (self._system or self._arguments):
            raise ConfigError("data.system_prompt and data.chat_template_args need data.apply_chat_template=true.")
        if taken := _OWN_ARGUMENTS.intersection(self._arguments):
            raise ConfigError(f"data.chat_template_args cannot set {', '.join(sorted(taken))}. Remove it.")

    def turns(self, example: Example) -> str | Messages:
        """The prompt, followed by the label where that is the reply to learn."""
        prompt, label = example[:2]
        if not self.supervised or label is None:
            return prompt
        messages = _as_messages(prompt)
        if messages[-1]["role"] == "assistant":
            return prompt
        reply = label if isinstance(label, str) else json.dumps(label, ensure_ascii=False)
        return [*messages, {"role": "assistant", "content": reply}]

    def text(self, example: Example) -> str:
        if self._chat:
            return self._apply(self.turns(example), example[3], open_reply=not self.supervised)
        if not isinstance(example[0], str):
            raise BadRecord("the prompt is a list of messages, which needs data.apply_chat_template=true.")
        return "".join(message["content"] for message in _as_messages(self.turns(example)))

    def encode(self, example: Example) -> tuple[list[int], list[int]]:
        """The ids, and for each whether it is scored."""
        text = self.text(example)
        # A template writes its own BOS, and so does a user who has applied one already.
        add_special = not self._chat and not (self.tokenizer.bos_token and text.startswith(self.tokenizer.bos_token))
        encoded = self.tokenizer(
            text, add_special_tokens=add_special, return_offsets_mapping=self.supervised, verbose=False
        )
        ids = encoded["input_ids"]
        if not self.supervised:
            return ids, [0] * len(ids)
        mask = [0] * (len(ids) + 1)
        for start, end in self._replies(example, text) if self._chat else [(len(example[0]), len(text))]:
            for position in _reply_tokens(text, encoded["offset_mapping"], start, end):
                mask[position] = 1
        if mask[0]:
            raise BadRecord("nothing comes before the first assistant turn. Start with a user or system message.")
        if mask[-1] and self.tokenizer.eos_token_id not in (None, ids[-1]):
            ids = [*ids, self.tokenizer.eos_token_id]  # Nothing in the text ends the last reply.
        length = max((position + 1 for position in range(len(ids)) if mask[position]), default=0)
        return ids[:length], mask[:length]

    def _replies(self, example: Example, text: str) -> list[tuple[int, int]]:
        """Where in `text` each assistant turn lies, found by rendering it again with that turn swapped out.

        Rendering ever longer prefixes would not do: some templates rewrite a turn once another follows it.
        """
        messages, tools, spans = _as_messages(self.turns(example)), example[3], []
        for number, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            swapped = [*messages[:number], {"role": "assistant", "content": _PLACEHOLDER}, *messages[number + 1 :]]
            before, found, after = self._apply(swapped, tools, open_reply=False).partition(_PLACEHOLDER)
            if not found:
                raise BadRecord(f"the chat template leaves out message {number + 1}, an assistant turn.")
            opening = self._apply(messages[:number], tools, open_reply=True) if number else before
            start = len(opening) if text.startswith(opening) else _shared_length(text, before)
            spans.append((start, len(text) - _shared_length(text[start:][::-1], after[::-1])))
        return spans

    def _apply(self, turns: str | Messages, tools: Any, *, open_reply: bool) -> str:
        messages = _as_messages(turns)
        if self._system and all(message["role"] != "system" for message in messages):
            messages = [{"role": "system", "content": self._system}, *messages]
        arguments = self._arguments | ({"tools": tools} if tools else {})
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=open_reply, **arguments
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise BadRecord(f"the chat template refuses these messages: {error}") from None


def _as_messages(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _shared_length(a: str, b: str) -> int:
    return len(os.path.commonprefix([a, b]))  # noqa: RUF071  These are texts, not paths.


def _reply_tokens(text: str, offsets: list[tuple[int, int]], start: int, end: int) -> range:
    """The tokens of `text[start:end]` and the one that ends the turn, which is one past the last if there is none."""
    first = next((i for i, (_, stop) in enumerate(offsets) if stop > start), len(offsets))
    closing = (i for i, (begin, stop) in enumerate(offsets) if text[max(begin, end) : stop].strip())
    return range(first, next(closing, len(offsets)) + 1)
