"""A sample's turns in messages. Tokens are added while the template extends them, and else a new context begins."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from miles.chat.codec import OTHER_TEMPLATE, Answer, Chat, Question, Refusal, trimmed
from miles.chat.parsing import load_parsers
from miles.chat.tool_calls import tries_a_call
from miles.chat.turn import Transcript, Turn
from miles.data import Tokenizer
from miles.data.messages import as_messages
from miles.errors import MilesError
from miles.image import CANNOT_SEE, marked_in
from miles.rollout.messages import add_reply
from miles.sample import COLUMNS, Messages, Sample, Status, pack

if TYPE_CHECKING:
    from miles.rollout.sampler import Sampler

_OF_ONE_CONTEXT = ("prompt_ids", "response", "draws", "routing", "images", *COLUMNS)
_LONGEST_TOKEN = 128  # In characters. Tokenizing a text takes a hundred times its size in memory.


async def take_turn(
    sampler: "Sampler", sample: Sample, stop: list[str], generate: Callable[[], Awaitable[object]]
) -> Turn:
    """Brings the sample's tokens up to its messages, has `generate` sample a reply, and adds that to the messages."""
    chat, held = _checked_chat(sampler.chat, sample), sample.transcript or Transcript()
    sample.messages = sample.messages or list(map(dict, as_messages(sample.prompt)))
    if sample.tool_schemas:
        await load_parsers()
    is_prefill = not held.ends and sample.messages[-1]["role"] == "assistant"
    question = Question(_as_sampled(sample.messages, held), sample.tool_schemas, stop=stop, continues=is_prefill)
    sample.attached = known = sample.attached | {image.mark: image for image in sample.images}
    if (parts := await asyncio.to_thread(_rendered, chat, question, _added(sample), held)) is None:
        return _no_turn(sample, "template_refusal")

    text, ids = "".join(parts), sample.prompt_ids + sample.response_ids
    ends = tuple(end for end in held.ends if text.startswith(held.text[: end[0]]))
    characters, tokens = ends[-1] if ends else (0, 0)
    if len(text) - characters > _LONGEST_TOKEN * sampler.max_input:
        return _no_turn(sample, "context_overflow")
    if known and not chat.tower:
        raise MilesError(f"An episode or a tool gave an image. {CANNOT_SEE}")
    new = await asyncio.to_thread(chat.tokens, _after(parts, characters), known, ids[tokens - 1] if tokens else None)
    if len(context := ids[:tokens] + new) > sampler.max_input:
        return _no_turn(sample, "context_overflow")
    earlier = held.earlier
    if tokens == len(ids) and tokens:
        sample.append_context(new)
    else:
        earlier += ({name: vars(sample)[name] for name in _OF_ONE_CONTEXT},) if held.ends else ()
        _begin_context(sample, context)
    sample.images = marked_in(text, known)

    start = len(sample.response_ids)
    await generate()
    reply, is_cut = sample.response_ids[start:], sample.status is Status.TRUNCATED
    has_end = bool(reply) and reply[-1] in sampler.sampling.stop_token_ids
    answer = _numbered(chat.decode(question, context, reply, ended=has_end, cut=is_cut), sample)
    as_sampled = add_reply(sample.messages, answer.message, continues=is_prefill)
    text += _text_after(sampler.tokenizer, context, reply)
    replies = held.replies | {len(sample.messages) - 1: as_sampled}
    sample.transcript = Transcript(text, (*ends, (len(text), len(context) + len(reply))), replies, earlier)
    sample.ending = "length" if is_cut else "finished"
    count(sample, turns=1, tool_calls=len(answer.tool_calls), tool_errors=0)
    has_bad_call = bool(sample.tool_schemas) and not answer.tool_calls and tries_a_call(answer.text)
    return Turn(answer.text.strip(), answer.thinking.strip(), answer.tool_calls, answer.finish, has_bad_call)


def count(sample: Sample, **more: int) -> None:
    counts = sample.episode_counts
    sample.episode_counts = counts | {name: counts.get(name, 0) + number for name, number in more.items()}


def unfolded(sample: Sample) -> list[Sample]:
    """A scored sample as the pieces of its trajectory: one for each context that its turns were sampled in."""
    held, sample.transcript = sample.transcript, None
    pieces = []
    for own in held.earlier if held and sample.status is not Status.FAILED else ():
        pieces.append(piece := copy.copy(sample))
        vars(piece).update(own)
        pack(piece)
    return [*pieces, sample]


def _checked_chat(chat: Chat | None, sample: Sample) -> Chat:
    if chat is None:
        raise MilesError("context.turn needs the model's chat template. Remove data.apply_chat_template=false.")
    known = sample.transcript.ends[-1][1] - len(sample.prompt_ids) if sample.transcript else 0
    if len(sample.response_ids) != known:
        raise MilesError(
            "context.turn goes on from sample.messages, which lack what context.generate or sample.append_context "
            "has added. Play a sample either in turns or in tokens."
        )
    if any(message["role"] == "tool" for message in sample.messages) and not chat.shows_results:
        raise MilesError(
            f"The chat template leaves out a tool's message, so the model would not see it. {OTHER_TEMPLATE}"
        )
    return chat


def _rendered(chat: Chat, question: Question, as_text: set[int], held: Transcript) -> list[str] | None:
    """None if the template refuses the model's last reply. Raises if it refuses what the episode has added."""
    try:
        return chat.render(question, as_text)
    except Refusal:
        last = max(held.replies, default=None)
        if last is None or question.messages[last : last + 1] != [held.replies[last]]:
            raise
        try:
            chat.render(replace(question, messages=question.messages[: last + 1]), as_text)
        except Refusal:
            return None
        raise


def _added(sample: Sample) -> set[int]:
    """The positions of the messages whose text stays text: all but the system's and those of the record."""
    given = as_messages(sample.prompt)
    return {number for number, each in enumerate(sample.messages) if each["role"] != "system" and each not in given}


def _as_sampled(messages: Messages, held: Transcript) -> Messages:
    """Each reply with its white space, unless the episode has changed it."""
    sampled = {n: reply for n, reply in held.replies.items() if messages[n : n + 1] == [trimmed(reply)]}
    return [sampled.get(number, message) for number, message in enumerate(messages)]


def _after(parts: Sequence[str], characters: int) -> list[str]:
    first = 0
    while characters > len(parts[first]):
        characters, first = characters - len(parts[first]), first + 1
    return [parts[first][characters:], *parts[first + 1 :]]


def _begin_context(sample: Sample, ids: list[int]) -> None:
    sample.prompt_ids, sample.response, sample.draws, sample.routing = ids, "", [], None
    vars(sample).update({name: [] for name in COLUMNS})


def _no_turn(sample: Sample, ending: str) -> Turn:
    sample.status, sample.ending = Status.TRUNCATED, ending
    return Turn("", "", [], ending)


def _numbered(answer: Answer, sample: Sample) -> Answer:
    """Some templates show a call's id, so a random one would make the run's tokens depend on more than its seed."""
    calls = enumerate(answer.tool_calls, sample.episode_counts.get("tool_calls", 0))
    return replace(answer, tool_calls=[replace(call, id=f"call_{number:09}") for number, call in calls])


def _text_after(tokenizer: Tokenizer, context: list[int], ids: list[int]) -> str:
    """Some tokenizers drop the space that a text begins with, so it is decoded after the token before it."""
    return str(tokenizer.decode([context[-1], *ids]).removeprefix(tokenizer.decode(context[-1:])))
