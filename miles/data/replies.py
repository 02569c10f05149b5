"""Finds the turns to learn in a rendered chat."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

from miles.data.forms import THINK, calls_of, function_of, with_function
from miles.data.messages import is_learned
from miles.data.probes import ASK, MARK, REPLY, mark
from miles.data.problems import BadRecord
from miles.data.template import ChatTemplate
from miles.sample import Messages

# Given messages and whether to open a reply, the text.
Render = Callable[[Messages, bool], str]

_BREAK = re.compile(r"[\s>](?=.)", re.DOTALL)
_UNFINISHED_WORD = re.compile(r"[^\s>\]]*\Z")


class ReplyFinder:
    """Finds where each turn to learn lies in a rendered chat.

    A turn starts where the chat before it ends with a reply opened, and stops where the chat with it ends.

    Those shorter chats need not be prefixes of the whole, since templates rewrite a turn once another follows it. So
    each message gets a mark, and only what comes after the last mark is compared. Roles, calls and ids stay as they
    are, so a template that takes the chat takes these copies.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._cuts = template.cuts
        closing = template.after([ASK, REPLY])
        marker = template.first_marker(closing)
        self._closing = closing[marker[1] :] if marker else closing
        # Such an ending is no token that sampling could stop at.
        self.closes_with_text = not marker and len(template.tokenizer.tokenize(closing.strip())) > 1
        # Where only the next turn's first token ends a reply, as in GLM: that token, by whether the reply has calls.
        self.next_turn_ids = {
            calls: None if closing.strip() else template.end_id(calls=calls, is_last=False) for calls in (False, True)
        }
        self._longest_opening = len(template.after([ASK], open_reply=True))

    def spans(self, messages: Messages, text: str, render: Render) -> Iterator[tuple[int, int]]:
        """Where each learned turn lies in `text`, up to the token that ends it."""
        marked = [self._marked(message, mark(number)) for number, message in enumerate(messages)]
        whole = render(marked, False)
        if MARK.sub("", whole) != text:  # The template reacts to the marks.
            marked, whole = messages, text
        for number, message in enumerate(messages):
            if not is_learned(message):
                continue
            start, end = _greeting(marked, number, whole, render) or self._span(marked, number, whole, render)
            yield len(MARK.sub("", whole[:start])), len(MARK.sub("", whole[: max(start, end)]))

    def _span(self, marked: Messages, number: int, whole: str, render: Render) -> tuple[int, int]:
        opening = render(marked[:number], True) if number else MARK.split(render([REPLY], False))[0]
        start, missed = _place(opening, whole)
        with_turn = whole if number == len(marked) - 1 else render(marked[: number + 1], False)
        end, _ = _place(self._without_closing(with_turn), whole)
        if missed > self._longest_opening and number:
            raise BadRecord(
                "the chat template rewrites a chat so much as it grows that its replies cannot be found. "
                "Give each record one reply, or set data.chat_template_args.chat_template."
            )
        return start, end

    def _without_closing(self, text: str) -> str:
        """A call may have an ending of its own, whose token is then the one that holds the last character."""
        return text.removesuffix(self._closing) if text.endswith(self._closing) else text.rstrip()[:-1]

    def _marked(self, message: dict[str, Any], text: str) -> dict[str, Any]:
        """The mark goes where templates do not look: not at an end of the content, nor in thinking."""
        if calls := calls_of(message):
            name = f"{function_of(calls[-1]).get('name')}{text}"
            return message | {"tool_calls": [*calls[:-1], with_function(calls[-1], name=name)]}
        content = message["content"]
        after_cuts = max((content.rfind(tag) + len(tag) for tag in self._cuts if tag in content), default=0)
        start, end = len(content) - len(content[after_cuts:].lstrip()), len(content.rstrip())
        if start >= end or message["role"] == "system":  # Templates move the system message about.
            return message
        place = found.end() if (found := _BREAK.search(content, start, end)) else end
        return message | {"content": content[:place] + text + content[place:]}


def _greeting(marked: Messages, number: int, whole: str, render: Render) -> tuple[int, int] | None:
    """Where a turn before the user's first lies, if the template takes no chat without a user, as Qwen3.5's does."""
    if any(message["role"] == "user" for message in marked[:number]):
        return None
    with contextlib.suppress(Exception):  # A template is a program, and can raise anything.
        render(marked[: number + 1], False)
        return None
    content = marked[number]["content"].strip()
    start = whole.find(content) if MARK.search(content) else -1
    return None if start < 0 else (start, start + len(content))


def _place(beginning: str, whole: str) -> tuple[int, int]:
    """Where in `whole` a shorter chat ends, and how many of its last characters are not there."""
    anchor = max((each for each in MARK.findall(beginning) if each in whole), default="")
    place = whole.index(anchor) + len(anchor)
    rest = beginning[beginning.index(anchor) + len(anchor) :]
    if whole.startswith(rest, place):
        return place + len(rest), 0
    shared = os.path.commonprefix([rest, whole[place : place + len(rest)]])  # noqa: RUF071  Texts, not paths.
    shared = shared[: -len(THINK)] if shared.endswith(THINK) else shared
    length = len(shared) - len(_UNFINISHED_WORD.search(shared[-64:])[0])  # type: ignore[index]
    return place + length, len(rest) - length


def reply_tokens(text: str, offsets: list[tuple[int, int]], start: int, end: int) -> range:
    """The tokens of `text[start:end]` and the one that ends the turn, which is one past the last if there is none."""
    first = next((i for i, (_, stop) in enumerate(offsets) if stop > start), len(offsets))
    closing = (i for i, (begin, stop) in enumerate(offsets) if text[max(begin, end) : stop].strip())
    return range(first, next(closing, len(offsets)) + 1)
