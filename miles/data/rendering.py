"""From a prompt to the text and the ids that the model sees."""

import functools
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from miles.config.inputs import DataConfig
from miles.data.forms import Tools, calls_of
from miles.data.image_store import ImageStore
from miles.data.messages import as_messages
from miles.data.offer import Offer
from miles.data.problems import BadRecord
from miles.data.proof import Proof, TurnMarkers
from miles.data.records import Example
from miles.data.replies import ReplyFinder, reply_tokens
from miles.data.template import chat_template
from miles.data.tokenizer import Tokenizer, changed_by, ends_only_a_message
from miles.errors import ConfigError
from miles.image import MARK
from miles.sample import Messages

log = logging.getLogger(__name__)

_PLAIN_TEXT = "What is 2 + 2? It is 4."
_ROUND_TRIP_CHARACTERS, _ROUND_TRIPS = 2000, 64


class Renderer:
    """Applies the system prompt, the chat template and the tokenizer. If `supervised`, the replies are included."""

    def __init__(
        self,
        config: DataConfig,
        tokenizer: Tokenizer,
        supervised: bool,
        offer: Offer | None = None,
        images: ImageStore | None = None,
    ) -> None:
        self.tokenizer, self.images = tokenizer, ImageStore() if images is None else images
        self._offer = offer
        self.supervised = supervised
        self._system, self._prefill = config.system_prompt, config.prefill
        self._template = template = chat_template(config, tokenizer, supervised)
        is_checked = template is not None and not template.is_bare
        self._proof = Proof(template, supervised) if template and is_checked else None
        self._markers = TurnMarkers(template) if template and is_checked else None
        self._finder = ReplyFinder(template) if template and supervised else None
        self._leaves_out_reply = is_checked and not supervised and not config.prefill
        # A text with none of these fares as any other does in its place, so `check` need not see it.
        self.cuts = template.cuts if template and is_checked else ()
        self.turn_signs = self._markers.signs if self._markers else ()
        self.roles = template.roles if template else frozenset()
        self._round_trips_left = _ROUND_TRIPS
        self._warn = functools.cache(log.warning)

    def prompt(self, example: Example) -> str | Messages:
        """The prompt, less the reply that it ends in where the model is to write its own."""
        prompt = example[0]
        if isinstance(prompt, str) or prompt[-1]["role"] != "assistant" or not self._leaves_out_reply:
            return prompt
        self._warn(
            "Some prompts end in an assistant's turn. It is left out, so that the model writes that reply itself. "
            "To have the model continue the turn instead, set data.prefill=true."
        )
        while prompt and prompt[-1]["role"] == "assistant":
            prompt = prompt[:-1]
        if not any(message["content"].strip() for message in prompt):
            raise BadRecord("the prompt has only the assistant's turns. Add a user's, or set data.prefill=true.")
        return prompt

    def turns(self, example: Example) -> str | Messages:
        """The prompt, followed by the label where that is the reply to learn."""
        prompt, label = self.prompt(example), example[1]
        if not self.supervised or label is None:
            return prompt
        messages = as_messages(prompt)
        if messages[-1]["role"] == "assistant":
            return prompt
        reply = label if isinstance(label, str) else json.dumps(label, ensure_ascii=False)
        return [*messages, {"role": "assistant", "content": reply}]

    def conversation(self, example: Example) -> tuple[Messages, Tools]:
        """The messages, the system prompt included, and the schemas of the tools that they come with."""
        tools = self._offer.chosen(example[3]) if self._offer else example[3]
        tools = tools or (self._template.arguments.get("tools") if self._template else None)
        return list(map(dict, self._messages(example))), list(tools or ())

    def check(self, example: Example) -> None:
        """Raises unless all of the example's text reaches the model, and only once through the template."""
        messages = self._messages(example)
        if self._markers and any(self._markers.are_in(m["content"]) for m in messages if m["role"] == "user"):
            raise BadRecord(
                "the prompt is already in the chat template's form, and would get it twice. "
                "Set data.apply_chat_template=false, or give the messages without the template's markers."
            )
        with _blaming_the_record():
            self._whole(*self._shown(example))

    def check_tokenizer(self, example: Example) -> None:
        """That the first texts come back from their ids. A tokenizer that garbles the plainest text is refused."""
        if not self._round_trips_left:
            return
        self._round_trips_left -= 1
        for text in (MARK.sub("", each["content"])[:_ROUND_TRIP_CHARACTERS] for each in self._messages(example)):
            if (back := changed_by(self.tokenizer, text)) is None:
                continue
            if garbled := self._garbled_plain_text():
                raise ConfigError(
                    f"model.path: the tokenizer turns {_PLAIN_TEXT!r} into {garbled!r}, so prompts and replies would "
                    "be misread. Restore the model's own tokenizer.json."
                )
            log.warning("The tokenizer does not keep all text as it is: %.200r comes back as %.200r.", text, back)
            self._round_trips_left = 0
            return

    def text(self, example: Example) -> str:
        if self._template is None:
            if not isinstance(example[0], str):
                raise BadRecord("the prompt is a list of messages, which needs data.apply_chat_template=true.")
            return "".join(message["content"] for message in self._messages(example))
        messages, tools = self._shown(example)
        with _blaming_the_record():
            if self._prefill and not self.supervised and messages[-1]["role"] == "assistant":
                if calls_of(messages[-1]):
                    raise BadRecord("the prompt ends in a tool call, which cannot be continued. Add its result.")
                return self._template.render_unfinished(messages, tools)
            whole = self._whole(messages, tools)
            return self._template.render(messages, tools, open_reply=not self.supervised, whole=whole)

    def counted_text(self, example: Example) -> str:
        """The text whose tokens count towards the limit: nothing after the last turn to learn does."""
        text = self.text(example)
        return text[: self._replies(example, text)[-1][1]] if self.supervised else text

    def encode(self, example: Example) -> tuple[list[int], list[int]]:
        """The ids, and for each whether it is scored."""
        text, bos = self.text(example), self.tokenizer.bos_token
        spans = self._replies(example, text) if self.supervised else []
        if self._finder and self._finder.closes_with_text:
            text = text[: spans[-1][1]]  # The tokenizer's end token takes its place.
        if self.images:
            expanded = self.images.expanded
            text, spans = expanded(text), [(len(expanded(text[:a])), len(expanded(text[:b]))) for a, b in spans]
        # A template writes its own BOS, and so does a user who has applied one already.
        add_special = self._template is None and not (bos and text.startswith(bos))
        encoded = self.tokenizer(
            text, add_special_tokens=add_special, return_offsets_mapping=self.supervised, verbose=False
        )
        ids = encoded["input_ids"]
        if not self.supervised:
            return ids, [0] * len(ids)
        mask = [0] * (len(ids) + 1)
        for start, end in spans:
            positions = reply_tokens(text, encoded["offset_mapping"], start, end)
            for position in positions:
                mask[position] = 1
            if positions[-1] < len(ids) and ends_only_a_message(self.tokenizer, ids[positions[-1]]):
                mask[positions[-1]] = 0  # It stands for the model's own ending, and sampling would not stop at it.
        if mask[0]:
            raise BadRecord("nothing comes before the first assistant turn. Start with a user or system message.")
        if mask[-1] and (end_id := self._missing_end(example)) not in (None, ids[-1]):
            ids = [*ids, end_id]
        length = max((position + 1 for position in range(len(ids)) if mask[position]), default=0)
        return ids[:length], mask[:length]

    def _messages(self, example: Example) -> Messages:
        messages = as_messages(self.turns(example))
        if self._system and all(message["role"] != "system" for message in messages):
            return [{"role": "system", "content": self._system}, *messages]
        return messages

    def _missing_end(self, example: Example) -> int | None:
        """The token for a last reply that nothing in the text ends."""
        own = self._finder.next_turn_ids[bool(calls_of(self._messages(example)[-1]))] if self._finder else None
        return self.tokenizer.eos_token_id if own is None else own

    def _shown(self, example: Example) -> tuple[Messages, Tools | None]:
        messages = self._messages(example)
        return self._offer.shown(messages, example[3]) if self._offer else (messages, example[3])

    def _whole(self, messages: Messages, tools: Tools | None) -> frozenset[int]:
        return self._proof.check(messages, tools) if self._proof else frozenset()

    def _replies(self, example: Example, text: str) -> list[tuple[int, int]]:
        if not (self._finder and (template := self._template)):
            return [(len(example[0]), len(text))]
        messages = self._messages(example)
        with _blaming_the_record():
            whole = self._whole(messages, example[3])

            def render(some: Messages, open_reply: bool) -> str:
                return template.render(some, example[3], open_reply=open_reply, whole=whole)

            return list(self._finder.spans(messages, text, render))

    def _garbled_plain_text(self) -> str | None:
        """A tokenizer with a small vocabulary of its own is not expected to read it."""
        with suppress(Exception):  # The tokenizers library raises a bare Exception for a word that it lacks.
            ids = self.tokenizer.encode(_PLAIN_TEXT, add_special_tokens=False)
            if not set(ids) & set(self.tokenizer.all_special_ids):
                return changed_by(self.tokenizer, _PLAIN_TEXT)
        return None


@contextmanager
def _blaming_the_record() -> Iterator[None]:
    try:
        yield
    except (BadRecord, ConfigError):
        raise
    except Exception as error:  # A template is a program, and can raise anything.
        raise BadRecord(f"the chat template refuses these messages: {error}") from None
