"""What a built-in reward reads of each family's reply."""

import asyncio

import pytest

from miles.data.template import ChatTemplate
from miles.rewards.builtin import grade
from miles.rollout.sampler import Episode
from miles.rollout.turns import last_turn
from miles.sample import Sample
from tests.support.chat import Script
from tests.support.chat_formats import CALLERS, FORMATS, THINKERS, THOUGHT


def played(name, *turns, budget=None):
    """Between two turns comes a tool's result, which holds another number."""
    script = Script(*turns, chat_format=FORMATS[name])
    tokenizer, sampler = script.tokenizer, script.sampler()
    prompt = ChatTemplate(tokenizer, {}).render([{"role": "user", "content": "Hi"}], None, open_reply=True)
    sample = Sample("Hi", prompt_ids=tokenizer.encode(prompt))
    for number in range(len(turns)):
        sample.append_context(tokenizer.encode("Sunny, 30" + prompt.partition("Hi")[2]) if number else [])
        asyncio.run(sampler.generate(Episode((0, 0, 0)), sample, budget, ()))
    sample.last_turn = last_turn(sample, sampler._text)
    return sample


def score(reward, sample, label):
    sample.label = label
    return grade(reward, sample)


@pytest.mark.parametrize("name", FORMATS)
def test_the_answer_is_read_without_thinking_or_markers(name):
    assert score("exact", played(name, FORMATS[name].thinking + FORMATS[name].answer), "12") == 1


@pytest.mark.parametrize("name", CALLERS)
def test_the_answer_after_a_call_is_read(name):
    each = FORMATS[name]
    assert score("exact", played(name, each.thinking + each.call, each.thinking + each.answer), "12") == 1


@pytest.mark.parametrize("name", THINKERS)
def test_thinking_is_no_answer_wherever_the_reply_is_cut_off(name):
    each = FORMATS[name]
    tokenizer, reply = each.tokenizer(), each.thinking + each.answer
    start, end = (len(tokenizer.encode(text)) for text in (reply.partition(THOUGHT)[0] + THOUGHT, each.thinking))
    assert not any(score("last_number", played(name, reply, budget=n), "7") for n in range(start, end + 1))


def test_a_harmony_response_keeps_its_messages_apart():
    reply = FORMATS["gpt-oss"].thinking + "<|channel|>final <|constrain|>json<|message|>12"
    sample = played("gpt-oss", reply + "<|return|>")
    assert sample.response == reply and score("exact", sample, "12") == 1
