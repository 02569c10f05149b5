"""The gateway, through the official clients."""

import asyncio
import functools
import json
import math
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from miles.agents.gateway import anthropic_api, openai_api
from miles.agents.gateway import server as gateway_module
from miles.agents.gateway.server import MAX_BODY_BYTES, Gateway
from miles.agents.gateway.session import Session
from miles.chat.codec import Chat, Question
from miles.engine.request import RequestRefused
from miles.rollout.sampler import Episode
from miles.sample import Sample
from tests.support.chat import Script, byte_tokenizer, tool_call, until

HELLO = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
OPENAI_TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Now.", "parameters": SCHEMA}}]
ANTHROPIC_TOOLS = [{"name": "weather", "description": "Now.", "input_schema": SCHEMA}]
CALLING = f"<think>Look it up.</think>One moment.{tool_call('weather', city='Zürich')}"


def in_a_loop(test):
    return functools.wraps(test)(lambda *args, **kwargs: asyncio.run(asyncio.wait_for(test(*args, **kwargs), 120)))


@asynccontextmanager
async def served(*replies, turns=math.inf, chat_format=None, sees=False, **sampler_settings):
    script = Script(*replies, chat_format=chat_format, sees=sees)
    gateway = Gateway(Chat(script.tokenizer, {}, {}, tower=script.tower))
    session = Session(script.sampler(**sampler_settings), Episode((0, 0, 0)), turns)
    async with (
        gateway.serving("127.0.0.1"),
        gateway.admitting(session) as key,
        openai.AsyncOpenAI(base_url=f"{gateway.url}/v1", api_key=key) as first,
        anthropic.AsyncAnthropic(base_url=gateway.url, api_key=key) as second,
        httpx.AsyncClient(base_url=gateway.url, headers={"x-api-key": key}, trust_env=False) as plain,
    ):
        yield SimpleNamespace(**locals())


async def ask_openai(served, stream=False, messages=HELLO, **options):
    completions = served.first.chat.completions
    if not stream:
        return await completions.create(model="any", messages=messages, **options)
    state, options = ChatCompletionStreamState(), options | {"stream": True, "stream_options": {"include_usage": True}}
    async for chunk in await completions.create(model="any", messages=messages, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


async def ask_anthropic(served, stream=False, messages=HELLO, max_tokens=1000, **options):
    options |= {"model": "any", "messages": messages, "max_tokens": max_tokens}
    if not stream:
        return await served.second.messages.create(**options)
    async with served.second.messages.stream(**options) as events:
        return await events.get_final_message()


async def ask_responses(served, stream=False, messages=HELLO, **options):
    options |= {"model": "any", "input": messages}
    if not stream:
        return await served.first.responses.create(**options)
    async with served.first.responses.stream(**options) as events:
        return [event async for event in events][-1].response


THINKING = {"type": "adaptive"}
BOTH = pytest.mark.parametrize("ask", [ask_openai, ask_anthropic])
EACH_API = pytest.mark.parametrize("ask", [ask_openai, ask_anthropic, ask_responses])
WHOLE_AND_STREAMED = pytest.mark.parametrize("stream", [False, True])


def assert_one_sample_with_both_replies(s):
    [sample] = s.session.trace.samples(Sample(""))
    sampled = [i for i, is_scored in zip(sample.response_ids, sample.loss_mask, strict=True) if is_scored]
    assert sampled == s.script.requests[0].ids + s.script.requests[1].ids
    assert [p for p in sample.logprobs if p] == [-i / 1000 for i in sampled]
    assert set(sample.weight_versions) == {-1, 1, 2}
    assert s.script.context(1).endswith("<|s|>tool\nSunny<|e|><|s|>assistant\n")


@WHOLE_AND_STREAMED
@in_a_loop
async def test_openai_gets_thinking_and_a_tool_call_and_sends_them_back(stream):
    async with served(CALLING, "It is sunny.") as s:
        first = await ask_openai(s, stream, tools=OPENAI_TOOLS)
        message = first.choices[0].message
        assert (message.content, message.reasoning_content) == ("One moment.", "Look it up.")
        assert (message.tool_calls[0].function.name, first.choices[0].finish_reason) == ("weather", "tool_calls")
        assert message.tool_calls[0].function.arguments == '{"city": "Zürich"}'
        assert first.usage.completion_tokens == len(s.script.requests[0].ids)
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sunny"}
        second = await ask_openai(s, stream, [*HELLO, message.model_dump(), result], tools=OPENAI_TOOLS)
        assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("It is sunny.", "stop")
        assert_one_sample_with_both_replies(s)


@WHOLE_AND_STREAMED
@in_a_loop
async def test_anthropic_gets_thinking_and_a_tool_call_and_sends_them_back(stream):
    async with served(CALLING, "It is sunny.") as s:
        first = await ask_anthropic(s, stream, tools=ANTHROPIC_TOOLS, thinking=THINKING)
        thinking, text, call = first.content
        assert (thinking.thinking, text.text, call.input) == ("Look it up.", "One moment.", {"city": "Zürich"})
        assert (first.stop_reason, first.usage.output_tokens) == ("tool_use", len(s.script.requests[0].ids))
        result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Sunny"}]}
        history = [*HELLO, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        second = await ask_anthropic(s, stream, history, tools=ANTHROPIC_TOOLS, thinking=THINKING)
        assert (second.content[0].text, second.stop_reason) == ("It is sunny.", "end_turn")
        assert_one_sample_with_both_replies(s)


@in_a_loop
async def test_both_apis_give_one_conversation_the_same_tokens_and_count_them():
    async with served() as s:
        await ask_openai(s, messages=[{"role": "developer", "content": "Be brief."}, *HELLO], tools=OPENAI_TOOLS)
        system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")]
        await ask_anthropic(s, system=system, tools=ANTHROPIC_TOOLS, extra_body={"context_management": {}})
        counted = await s.second.messages.count_tokens(
            model="any", messages=HELLO, system=system, tools=ANTHROPIC_TOOLS
        )
        assert s.script.context(0) == s.script.context(1)
        assert counted.input_tokens == len(s.script.requests[0].prompt_ids)
        assert len(s.session.trace.calls) == 2


@BOTH
@in_a_loop
async def test_the_runs_sampling_wins_and_the_smaller_budget(ask):
    async with served("x" * 100, max_new_tokens=10) as s:
        for budget in (4, 50):
            reply = await ask(s, max_tokens=budget, extra_body={"temperature": 0, "top_p": 0.1, "top_k": 1})
        found = [
            (r.sampling.max_new_tokens, r.sampling.temperature, r.sampling.top_p, r.sampling.top_k)
            for r in s.script.requests
        ]
        assert found == [(4, 0.7, 0.9, 20), (10, 0.7, 0.9, 20)]
        assert s.script.requests[0].seed != s.script.requests[1].seed
        assert reply.choices[0].finish_reason == "length" if ask is ask_openai else reply.stop_reason == "max_tokens"


@in_a_loop
async def test_a_stop_sequence_is_trained_and_not_shown_and_a_reply_can_be_begun():
    async with served("one STOP two") as s:
        begun = [*HELLO, {"role": "assistant", "content": "Count:"}]
        reply = await ask_anthropic(s, messages=begun, stop_sequences=["STOP"])
        assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("one ", "stop_sequence", "STOP")
        assert s.script.context(0).endswith("assistant\nCount:")
        assert s.script.tokenizer.decode(s.session.trace.calls[0].reply.response_ids) == "one STOP"


@pytest.mark.parametrize(
    "call", ["<tool_call>\n{broken\n</tool_call>", "<tool_call>\n[1]\n</tool_call>", tool_call("other")]
)
@in_a_loop
async def test_a_malformed_tool_call_reaches_the_agent_as_text(call):
    async with served(call) as s:
        message = (await ask_openai(s, tools=OPENAI_TOOLS)).choices[0].message
        assert (message.content, message.tool_calls, s.session.failure) == (call, None, None)


@WHOLE_AND_STREAMED
@in_a_loop
async def test_a_context_that_is_too_long_gets_the_error_that_each_client_knows(stream):
    async with served(context=40) as s:
        long = [{"role": "user", "content": "x" * 14}]
        await ask_openai(s, stream, long)
        long[0]["content"] += "x"
        with pytest.raises(openai.BadRequestError) as first:
            await ask_openai(s, stream, long)
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 33 tokens > 32 maximum") as second:
            await ask_anthropic(s, stream, long)
        assert (first.value.code, second.value.body["error"]["type"]) == (
            "context_length_exceeded",
            "invalid_request_error",
        )
        assert (s.session.ending, s.session.failure) == ("context_overflow", None)


@in_a_loop
async def test_a_key_works_only_while_its_attempt_runs_and_only_for_inference():
    async with served() as s:
        async with s.gateway.admitting(Session(s.script.sampler(), Episode((0, 0, 1)), 1)) as ended:
            pass
        for key in (ended, "made-up"):
            with pytest.raises(openai.AuthenticationError) as first:
                await s.first.with_options(api_key=key).chat.completions.create(model="any", messages=HELLO)
            with pytest.raises(anthropic.AuthenticationError) as second:
                await s.second.with_options(api_key=key).messages.create(model="any", messages=HELLO, max_tokens=1)
            assert (first.value.code, second.value.body["error"]["type"]) == ("invalid_api_key", "authentication_error")
        for route in ("generate", "update_weights_from_tensor", "flush_cache", "abort_request", "v1/../generate"):
            assert (await s.plain.post(route, json={})).status_code == 404
        assert not s.script.requests


@pytest.mark.parametrize("route", ["v1/messages", "v1/chat/completions"])
@in_a_loop
async def test_a_bad_body_is_refused_and_is_no_failure_of_ours(route):
    async def chunks():
        for _ in range(17):
            yield b" " * 2**20

    picture = [{"role": "user", "content": [{"type": "image"}]}]
    async with served() as s:
        for content in (b" " * (MAX_BODY_BYTES + 1), chunks()):
            reply = await s.plain.post(route, content=content)
            assert (reply.status_code, "16 MiB" in reply.json()["error"]["message"]) == (413, True)
        for content in (b"{", b"[" * 100_000, b'{"messages": [{"role": "user", "content": "\xff"}]}'):
            assert (await s.plain.post(route, content=content)).status_code == 400
        for body in (
            {},
            {"messages": []},
            {"messages": [{}]},
            {"messages": HELLO, "max_tokens": -1},
            {"messages": picture},
        ):
            reply = await s.plain.post(route, json=body)
            assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
        assert (s.session.failure, s.script.requests) == (None, [])


@EACH_API
@WHOLE_AND_STREAMED
@in_a_loop
async def test_a_call_waits_while_the_engines_sleep_and_a_disconnect_aborts_it(ask, stream, monkeypatch):
    monkeypatch.setattr(gateway_module, "_KEEP_ALIVE_S", 0.01)
    async with served(turns=2) as s:
        s.script.awake.clear()
        staying, leaving = (asyncio.create_task(ask(s, stream)) for _ in range(2))
        await until(lambda: len(s.script.requests) == 2)
        leaving.cancel()
        await until(lambda: s.script.aborted == 1)
        await asyncio.sleep(0.05)
        assert not staying.done()
        s.script.awake.set()
        assert "Hello." in str(await staying)
        assert (len(s.session.trace.calls), s.session.turns_left) == (1, 1)


@EACH_API
@WHOLE_AND_STREAMED
@in_a_loop
async def test_an_engines_refusal_is_an_error_and_spoils_the_attempt(ask, stream):
    async with served(RequestRefused("5 engines died")) as s:
        with pytest.raises((openai.APIError, anthropic.APIError), match="engine has failed"):
            await ask(s, stream)
        assert (s.session.failure, s.session.fatal, len(s.script.requests)) == ("5 engines died", None, 1)


def test_tool_call_ids_have_the_length_that_mistrals_templates_demand():
    template = "[TOOL_CALLS]{% for m in messages %} {{ m.tool_call_id or m.tool_calls[0].id }}{% endfor %}"
    tokenizer, call = byte_tokenizer(), {"id": "call_0123456789ab", "function": {"name": "f", "arguments": "{}"}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": call["id"]}]
    ids = Chat(tokenizer, {"chat_template": template}, {}).encode(Question(messages, [], "", None, [], False))
    assert tokenizer.decode(ids) == "[TOOL_CALLS] 3456789ab 3456789ab"


def test_schemas_are_shown_as_the_client_sent_them():
    tokenizer, bare = byte_tokenizer(), {"name": "weather", "parameters": SCHEMA}
    first = openai_api.read({"messages": HELLO, "tools": [{"type": "function", "function": bare}]})
    second = anthropic_api.read({"messages": HELLO, "tools": [{"name": "weather", "input_schema": SCHEMA}]})
    expected = tokenizer.apply_chat_template(HELLO, first.tools, add_generation_prompt=True)["input_ids"]
    assert [Chat(tokenizer, {}, {}).encode(question) for question in (first, second)] == [expected] * 2


def test_messages_get_the_templates_form_and_the_runs_date():
    template = "{{ strftime_now('%Y') }}{% for m in messages if m.role == 'user' %} {{ m.content[0].text }}{% endfor %}"
    tokenizer, messages = byte_tokenizer(), [{"role": "developer", "content": "A"}, {"role": "user", "content": "B"}]
    chat = Chat(tokenizer, {"chat_template": template}, {}, "2001-02-03")
    assert tokenizer.decode(chat.encode(Question(messages, [], "", None, [], False))) == "2001 A\n\nB"


@pytest.mark.parametrize("space", ["", " ", "\n"])
@pytest.mark.parametrize(("parser", "form"), [("mistral", "[TOOL_CALLS]~[@]"), ("qwen", "<tool_call>~@~</tool_call>")])
def test_a_call_is_parsed_whatever_space_is_beside_its_markers(parser, form, space):
    tokenizer, call = byte_tokenizer(), json.dumps({"name": "weather", "arguments": {"city": "Bern"}})
    reply = form.replace("~", space).replace("@", call)
    question, chat = (
        Question(HELLO, OPENAI_TOOLS, "", None, [], False),
        Chat(tokenizer, {}, {"tool_call_parser": parser}),
    )
    answer = chat.decode(question, [1], tokenizer.encode(reply), ended=False, cut=False)
    assert [(each.name, each.arguments) for each in answer.tool_calls] == [("weather", {"city": "Bern"})]


@pytest.mark.parametrize("tools", [[], OPENAI_TOOLS])
def test_tags_that_are_special_tokens_are_read_and_turn_markers_are_not(tools):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<think>", "</think>", "<answer>", "</answer>"]})
    ids = tokenizer.encode("<think>Not 5.</think><|s|><answer>4</answer><pad><|e|>")
    answer = Chat(tokenizer, {}, {}).decode(
        Question(HELLO, tools, "", None, [], False), [1], ids, ended=True, cut=False
    )
    assert (answer.thinking, answer.text) == ("Not 5.", "<answer>4</answer>")
