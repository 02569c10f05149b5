"""Reads gpt-oss's format, harmony, in which a reply is a series of messages with a header each.

SGLang 0.5.23's parser misses a call that opens the reply, and one that is written as the model's template writes it.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

CHANNEL, _BODY = "<|channel|>", "<|message|>"
ANSWER_HEADER = f"{CHANNEL}final{_BODY}"
_END_OF_BODY = re.compile(r"<\|(?:end|start|channel)\|>|\Z")
_BARE_HEADER = re.compile(r"<\|(?:end|constrain)\|>|<\|start\|>\w*|<\|channel\|>\w* ?")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


class Message(NamedTuple):
    """A part of a reply. One with a recipient is a call of that tool, on whichever channel it is."""

    is_thinking: bool
    recipient: str | None
    body: str


def read_messages(reply: str) -> Iterator[Message]:
    """Text after the last header's channel, or with no header at all, is a message too."""
    header, *parts = reply.split(_BODY)
    for part in parts:
        end, recipient = next(_END_OF_BODY.finditer(part)).start(), _RECIPIENT.search(header)
        yield Message(f"{CHANNEL}analysis" in header, recipient[1] if recipient else None, part[:end])
        header = part[end:]
    if body := _BARE_HEADER.sub("", header):
        yield Message(f"{CHANNEL}analysis" in header, None, body)
