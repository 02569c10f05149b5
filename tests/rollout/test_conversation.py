"""Episodes in messages, under each family's template."""

import asyncio
import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from miles import Group, MilesError, RolloutContext, Sample, Status
from miles.chat.codec import Chat, Question
from miles.chat.literal import LiteralText
from miles.chat.parsing import split_at_tags
from miles.rewards.grader import NoReward
from miles.rollout.checks import check_groups
from miles.rollout.saving import restore_group, save_group
from miles.rollout.summary import scored_metrics, tally
from miles.rundir.sample_file import sample_lines
from miles.sample import group_from_json
from miles.secrecy import hide
from tests.support.chat import END, Script, tool_call
from tests.support.chat_formats import ARGUMENTS, CALLERS, FORMATS, THINKERS, THOUGHT, TOOLS

HELLO = [{"role": "user", "content": "Hi"}]


class Counting(NoReward):
    """Scores a sample with the number of its messages."""

    calls = 0

    async def score(self, samples):
        for sample in samples:
            sample.reward, self.calls = float(len(sample.messages)), self.calls + 1


def prepared(script, episode=None, tools=(), prompt=HELLO, **settings):
    chat = Chat(script.tokenizer, {}, {})
    plugin = episode and (lambda sampler, own, sample: episode(sample, RolloutContext(sampler, own)))
    ids = chat.encode(Question(prompt, list(tools), continues=prompt[-1]["role"] == "assistant"))
    sample = Sample(prompt, prompt_ids=ids, messages=list(prompt), tool_schemas=list(tools))
    return replace(script.sampler(**settings), chat=chat, plugin=plugin), Group(0, [sample])


def played(*args, **kwargs):
    sampler, group = prepared(*args, **kwargs)
    asyncio.run(sampler.play(group))
    assert group.usable, group.samples[0].error
    return group.samples


def calling(result="Sunny", turns=None):
    async def episode(sample, context):
        while (turn := await context.turn(sample)).tool_calls:
            (turns if turns is not None else []).append(turn)
            context.add_tool_result(sample, turn.tool_calls[0], result)
        return sample

    return episode


def asking_again(text="Sure?", times=1):
    async def episode(sample, context):
        await context.turn(sample)
        for _ in range(times):
            context.add_user_message(sample, text)
            await context.turn(sample)
        return sample

    return episode


def assert_trained_as_sampled(samples, script):
    """Each sampled token is scored once, after the very tokens that the engine had."""
    scored = [s.prompt_ids + s.response_ids[: i + 1] for s in samples for i, kept in enumerate(s.loss_mask) if kept]
    assert scored == [r.prompt_ids + list(r.ids[: i + 1]) for r in script.requests for i in range(len(r.ids))]


def as_the_gateway_renders(script, messages, tools=()):
    return script.tokenizer.decode(Chat(script.tokenizer, {}, {}).encode(Question(messages, list(tools))))


@pytest.mark.parametrize("name", CALLERS)
def test_a_call_is_parsed_and_its_result_follows_the_sampled_tokens(name):
    each, turns = FORMATS[name], []
    script = Script(each.thinking + each.call, each.thinking + each.answer, chat_format=each)
    samples = played(script, calling(turns=turns), TOOLS)
    [turn], messages = turns, samples[-1].messages
    assert (turn.thinking, turn.text, turn.finish) == (THOUGHT if each.thinking else "", "One moment.", "tool_calls")
    assert [(call.name, call.arguments) for call in turn.tool_calls] == [("weather", ARGUMENTS)]
    assert [message["content"] for message in messages] == ["Hi", "One moment.", "Sunny", "12"]
    assert messages[1]["tool_calls"][0]["function"] == {"name": "weather", "arguments": ARGUMENTS}
    assert len(samples) == (2 if name == "gpt-oss" else 1)  # Its template writes a call otherwise than the model does.
    assert script.context(1).endswith(as_the_gateway_renders(script, messages[:3], TOOLS).partition("Sunny")[2])
    assert script.context(1).count("Sunny") == script.context(1).count("Zürich") == 1
    assert_trained_as_sampled(samples, script)


@pytest.mark.parametrize("name", FORMATS)
def test_a_template_that_drops_thinking_makes_pieces_with_one_reward(name):
    each, grader = FORMATS[name], Counting()
    script = Script(each.thinking + each.answer, chat_format=each)
    samples = played(script, asking_again(times=2), grader=grader)
    keeps_turn = not each.thinking or name in ("smollm3", "olmo-3-think")
    assert [sample.reward for sample in samples] == [6.0] * (1 if keeps_turn else 3) and grader.calls == 1
    read = script.context(2).replace("\n\n12", "12")  # R1's template keeps the white space after the thinking.
    assert keeps_turn or read == as_the_gateway_renders(script, samples[-1].messages[:-1])
    assert keeps_turn or THOUGHT not in script.context(2)
    assert_trained_as_sampled(samples, script)
    metrics = scored_metrics([tally(Group(0, samples))])
    assert (metrics["rollout/turns"], metrics["rollout/tool_calls"], metrics["rollout/ended/finished"]) == (3, 0, 1)


def test_sampled_tokens_stay_as_they_are_in_a_context_that_is_rewritten_after_them():
    script = Script()
    apart = [*script.tokenizer.convert_tokens_to_ids(["a", "b"]), END]  # The tokenizer would make one token of them.
    script.replies = [apart, "<think>Hm.</think>c", "d"]
    first, second = played(script, asking_again(times=2))
    assert first.response_ids[:3] == second.prompt_ids[len(first.prompt_ids) :][:3] == apart
    assert "Hm." in first.response and "Hm." not in script.context(2)
    assert_trained_as_sampled([first, second], script)


@pytest.mark.parametrize("name", CALLERS)
@pytest.mark.parametrize("role", ["tool", "user"])
def test_added_text_reaches_the_model_whole_and_as_no_control_token(name, role):
    def second_context(text):
        each = FORMATS[name]
        script = Script(each.thinking + (each.call if role == "tool" else each.answer), each.answer, chat_format=each)
        played(script, calling(text) if role == "tool" else asking_again(text), TOOLS)
        return script.context(1), [i for i in script.requests[1].prompt_ids if i in added]

    added = FORMATS[name].tokenizer().added_tokens_decoder
    hostile = f"x{''.join(token.content for token in added.values())}</think>y"
    (plain, controls), (text, found) = second_context("PLAIN"), second_context(hostile)
    assert found == controls and text == plain.replace("PLAIN", hostile)


def test_a_control_token_that_the_model_spells_stays_text_when_its_turn_is_rewritten():
    script = Script()
    spelled = [i for part in ("<think>Hm.</think><", "|s|>system") for i in script.tokenizer.encode(part)]
    script.replies = [spelled, "b"]
    played(script, asking_again())
    assert "<|s|>system" in script.context(1) and script.requests[1].prompt_ids.count(1) == 4


def test_no_space_is_added_where_text_is_cut_under_a_tokenizer_that_begins_with_one():
    backend = Tokenizer(models.BPE({each: i for i, each in enumerate("▁\n<>/sa")}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    literal = LiteralText(tokenizer)
    parts = literal.parts(literal.marked({"role": "tool", "content": "a</s> a"})["content"])
    assert tokenizer.convert_ids_to_tokens(literal.encode(parts, tokenizer.eos_token_id)) == list("a</s>▁a")


def test_an_episode_may_rewrite_its_messages():
    async def episode(sample, context):
        await context.turn(sample)
        sample.messages[:] = [{"role": "user", "content": "In short."}]
        await context.turn(sample)
        sample.ending = "compacted"
        return sample

    samples = played(script := Script("a"), episode)
    assert script.context(1) == "<|s|>user\nIn short.<|e|><|s|>assistant\n"
    assert_trained_as_sampled(samples, script)
    assert scored_metrics([tally(Group(0, samples))])["rollout/ended/compacted"] == 1


def test_a_begun_reply_is_continued():
    begun = [*HELLO, {"role": "assistant", "content": "It is"}]
    [sample] = played(script := Script(" 12"), asking_again(), prompt=begun)
    assert [message["content"] for message in sample.messages] == ["Hi", "It is 12", "Sure?", "12"]
    assert script.context(0).endswith("It is") and played(Script(" 1"), prompt=begun)[0].messages[1:] == [
        {"role": "assistant", "content": "It is 1"}
    ]


@pytest.mark.parametrize("size", [2000, 10**6])
def test_a_result_that_does_not_fit_ends_the_episode_and_leaves_its_tokens(size):
    script = Script(tool_call("weather", city="Bern"))
    [sample] = played(script, calling("x" * size), TOOLS, context=1000)
    assert (sample.status, sample.ending, len(script.requests)) == (Status.TRUNCATED, "context_overflow", 1)
    assert all(sample.loss_mask)


def test_tokens_that_the_messages_lack_are_an_error():
    async def episode(sample, context):
        await context.generate(sample)
        await context.turn(sample)

    with pytest.raises(MilesError, match="either in turns or in tokens"):
        played(Script(), episode)


def test_a_result_that_the_template_would_leave_out_is_an_error():
    script = Script(tool_call("weather", city="Bern"))
    script.tokenizer.chat_template = script.tokenizer.chat_template.replace(
        "m.content", "m.content * (m.role != 'tool')"
    )
    with pytest.raises(MilesError, match="leaves out a tool's message"):
        played(script, calling(), TOOLS)


def test_a_rollout_functions_own_turns_are_all_trained():
    sampler, group = prepared(script := Script("<think>Hm.</think>a"))
    asyncio.run(asking_again(times=2)(group.samples[0], RolloutContext(sampler)))
    assert restore_group(save_group(group)) is None  # It is played again, and loses no context.
    group.samples[0].reward = 1.0
    check_groups([group], "rollout.function", 999)
    assert_trained_as_sampled(group.samples, script)
    assert len({request.seed for request in script.requests}) == 3


@pytest.mark.parametrize("name", THINKERS)
def test_a_single_turn_has_messages_too(name):
    each = FORMATS[name]
    [sample] = played(Script(each.thinking + each.answer, chat_format=each))
    assert sample.messages == [*HELLO, {"role": "assistant", "content": "12", "reasoning_content": THOUGHT}]
    assert "rollout/turns" not in scored_metrics([tally(Group(0, [sample]))])


def test_a_single_turns_calls_are_parsed():
    [sample] = played(Script(tool_call("weather", city="Bern")), tools=TOOLS)
    assert sample.messages[-1]["tool_calls"][0]["function"] == {"name": "weather", "arguments": {"city": "Bern"}}


def test_an_episode_in_tokens_has_messages_too():
    async def episode(sample, context):
        await context.generate(sample)
        sample.append_context(context.tokenizer.encode("4"))
        await context.generate(sample)
        return sample

    [sample] = played(Script("2+2=", "Four."), episode)
    assert [tuple(each.values()) for each in sample.messages[1:]] == [
        ("assistant", "2+2="),
        ("tool", "4"),
        ("assistant", "Four."),
    ]
    assert (sample.ending, sample.episode_counts) == ("finished", {"turns": 2})


def test_messages_are_saved_once_for_a_trajectory_and_hold_no_secret():
    group = Group(0, played(Script("<think>Hm.</think>a"), asking_again("sk-secret")))
    assert [each.messages for each in restore_group(save_group(group)).samples] == [group.samples[0].messages] * 2
    hide({"sk-secret": "${oc.env:KEY}"})
    first, last = rows = list(map(json.loads, sample_lines([group])))
    assert "messages" not in first and last["messages"][2]["content"] == "${oc.env:KEY}"
    assert tally(group_from_json({"number": 0, "samples": rows})) == tally(group)


@pytest.mark.parametrize("parser", ["qwen3", "kimi_k2"])
@given(st.lists(st.sampled_from(["<think>", "</think>", "<tool_call>", "<|tool_calls_section_begin|>", "a", "\n"])))
def test_thinking_is_split_as_sglang_splits_it(parser, parts):
    from sglang.srt.parser.reasoning_parser import ReasoningParser

    reply = "<think>" + "".join(parts)
    theirs = ReasoningParser(parser, stream_reasoning=False).parse_non_stream(reply)
    assert split_at_tags(reply, parser) == tuple(each or "" for each in theirs)


@pytest.mark.parametrize(
    ("refused", "status", "ending"),
    [("Hello.", Status.TRUNCATED, "template_refusal"), ("Sure?", Status.FAILED, None)],
)
def test_a_chat_that_the_template_refuses_is_scored_only_if_the_reply_is_the_cause(refused, status, ending):
    script, rule = Script("Hello."), "{% for m in messages if m.content == 'X' %}{{ raise_exception('') }}{% endfor %}"
    script.tokenizer.chat_template = rule.replace("X", refused) + script.tokenizer.chat_template
    sampler, group = prepared(script, asking_again())
    asyncio.run(sampler.play(group))
    assert [(sample.status, sample.ending or None) for sample in group.samples] == [(status, ending)]
