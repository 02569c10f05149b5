"""The messages of a sample that was played in tokens: in one turn, or by `context.generate`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from miles.chat.codec import Chat, Question, trimmed
from miles.data.forms import THINK
from miles.data.messages import as_messages
from miles.sample import Messages, Sample, Status, stored_reply


def lacks_replies(sample: Sample) -> bool:
    """Whether its messages are still only those of its prompt."""
    if sample.status is Status.FAILED or sample.transcript or sample.episode_counts:
        return False
    return not sample.messages or sample.messages[-1:] == as_messages(sample.prompt)[-1:]


def add_replies(sample: Sample, chat: Chat | None, text_of: Callable[[Any], str], end_ids: tuple[int, ...]) -> None:
    """Each run of sampled tokens becomes an assistant's message, and what lies between them a tool's."""
    sample.messages = messages = list(sample.messages or map(dict, as_messages(sample.prompt)))
    stored = stored_reply(sample)
    is_own = np.ones(len(stored), np.bool_) if stored else sample.column("weight_versions") >= 0
    ends_in_reply = bool(messages) and messages[-1].get("role") == "assistant"
    if not is_own.any():  # A record for supervised training, or a reply that a plug-in has made up.
        messages += [] if ends_in_reply else [{"role": "assistant", "content": sample.response}]
        return

    def ids(start: int, end: int) -> list[int]:
        """Only when they are needed, since they may be in a depot."""
        return sample.column("response_ids")[start:end].tolist() if end > start else []

    edges = [] if is_own.all() else (np.flatnonzero(np.diff(is_own)) + 1).tolist()
    for start, end in zip([0, *edges], [*edges, len(is_own)], strict=True):
        text = text_of(ids(start, end)) if edges or not sample.response else sample.response
        if not is_own[start]:
            messages.append({"role": "tool", "content": text})
            continue
        context, reply = sample.prompt_ids + ids(0, start), {"role": "assistant", "content": text}
        if chat and sample.tool_schemas:
            question, own = Question([], sample.tool_schemas), ids(start, end)
            reply = chat.decode(question, context, own, ended=own[-1] in end_ids, cut=False).message
        elif chat:
            reply = chat.read(text, context).message
        add_reply(messages, reply, continues=ends_in_reply and not start)


def add_reply(messages: Messages, reply: dict[str, Any], *, continues: bool) -> dict[str, Any]:
    """Returns the message with its white space. One that `continues` the last message takes its place."""
    if continues:
        begun = messages.pop()
        opens_thinking = "reasoning_content" in reply and begun["content"].strip() == THINK
        reply = begun | reply | {"content": ("" if opens_thinking else begun["content"]) + reply["content"]}
    messages.append(trimmed(reply))
    return reply
