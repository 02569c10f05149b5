"""OpenAI's Responses API, through its client and its Agents SDK."""

import json
from pathlib import Path

import openai
import pytest

from tests.agents.test_gateway import (
    CALLING,
    HELLO,
    OPENAI_TOOLS,
    SCHEMA,
    WHOLE_AND_STREAMED,
    ask_openai,
    ask_responses,
    assert_one_sample_with_both_replies,
    in_a_loop,
    served,
)
from tests.support.chat import Script, needs_bubblewrap, play_once, tool_call, trace_of
from tests.support.outside import environment

TOOLS = [{"type": "function", "name": "weather", "description": "Now.", "parameters": SCHEMA}]


def encrypted_only(reply):
    thought = {"type": "reasoning", "summary": [], "encrypted_content": reply.output[0].encrypted_content}
    return [*HELLO, thought, *reply.output[1:]], {}


WAYS_BACK = {
    "items": lambda reply: (HELLO + reply.output, {}),
    "previous_response_id": lambda reply: ([], {"previous_response_id": reply.id}),
    "references": lambda reply: (HELLO + [{"type": "item_reference", "id": item.id} for item in reply.output], {}),
    "encrypted": encrypted_only,
}


@WHOLE_AND_STREAMED
@pytest.mark.parametrize("way", WAYS_BACK)
@in_a_loop
async def test_thinking_and_a_call_come_back_as_the_tokens_that_were_sampled(stream, way):
    async with served(CALLING, "It is sunny.") as s:
        asked = {"include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
        first = await ask_responses(s, stream, "Hi", tools=TOOLS, **asked)
        thought, _, call = first.output
        assert (thought.content[0].text, thought.summary[0].text) == ("Look it up.", "Look it up.")
        assert (first.output_text, call.name, call.arguments) == ("One moment.", "weather", '{"city": "Zürich"}')
        assert (first.status, first.usage.output_tokens) == ("completed", len(s.script.requests[0].ids))
        history, options = WAYS_BACK[way](first)
        history.append({"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"})
        assert (await ask_responses(s, stream, history, tools=TOOLS, **options)).output_text == "It is sunny."
        assert_one_sample_with_both_replies(s)


@in_a_loop
async def test_a_conversation_has_the_tokens_that_chat_completions_give_it():
    async with served() as s:
        await ask_openai(s, messages=[{"role": "system", "content": "Be brief."}, *HELLO], tools=OPENAI_TOOLS)
        await ask_responses(s, instructions="Be brief.", tools=TOOLS)
        counted = await s.first.responses.input_tokens.count(input="Hi", instructions="Be brief.", tools=TOOLS)
        assert s.script.context(0) == s.script.context(1)
        assert counted.input_tokens == len(s.script.requests[0].prompt_ids)


@in_a_loop
async def test_the_deltas_of_a_stream_add_up_to_its_items():
    async with served(CALLING) as s:
        events = [each async for each in await s.first.responses.create(input="Hi", tools=TOOLS, stream=True)]
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert {each.type: each.delta for each in events if each.type.endswith(".delta")} == {
        "response.reasoning_text.delta": "Look it up.",
        "response.output_text.delta": "One moment.",
        "response.function_call_arguments.delta": '{"city": "Zürich"}',
    }


@WHOLE_AND_STREAMED
@in_a_loop
async def test_a_custom_tool_in_a_namespace_takes_free_text(stream):
    grammar = {"type": "grammar", "syntax": "regex", "definition": "[a-z]+!"}
    patch = {"type": "custom", "name": "patch", "format": grammar}
    tools = [{"type": "namespace", "name": "files", "description": "The project.", "tools": [patch]}]
    async with served(tool_call("files__patch", input='a "b"\nc'), "Done.") as s:
        [call] = (await ask_responses(s, stream, tools=tools)).output
        assert (call.type, call.namespace, call.name, call.input) == ("custom_tool_call", "files", "patch", 'a "b"\nc')
        assert "[a-z]+!" in s.script.context(0) and "The project." in s.script.context(0)
        result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Sunny"}
        await ask_responses(s, stream, [*HELLO, call, result], tools=tools)
        assert_one_sample_with_both_replies(s)


@in_a_loop
async def test_a_response_can_be_followed_twice_without_its_instructions_and_only_if_it_is_stored():
    async with served() as s:
        first = await ask_responses(s, instructions="Be brief.")
        for text in ("Left", "Right"):
            await ask_responses(s, messages=text, previous_response_id=first.id)
        assert (
            s.script.context(2) == "<|s|>user\nHi<|e|><|s|>assistant\nHello.<|e|><|s|>user\nRight<|e|><|s|>assistant\n"
        )
        with pytest.raises(openai.BadRequestError) as refused:
            await ask_responses(s, previous_response_id=(await ask_responses(s, store=False)).id)
        assert refused.value.code == "previous_response_not_found"


@WHOLE_AND_STREAMED
@in_a_loop
async def test_a_reply_that_is_cut_is_incomplete_and_a_long_input_gets_its_code(stream):
    async with served(context=40) as s:
        cut = await ask_responses(s, stream, max_output_tokens=2)
        assert (cut.status, cut.incomplete_details.reason, cut.output_text) == ("incomplete", "max_output_tokens", "He")
        with pytest.raises(openai.BadRequestError) as refused:
            await ask_responses(s, stream, "x" * 40)
        assert (refused.value.code, s.session.ending) == ("context_length_exceeded", "context_overflow")


@needs_bubblewrap
def test_the_agents_sdk_calls_a_tool_and_parses_its_output_type_with_no_tracing(tmp_path):
    calling, answer = "<think>Add.</think>" + tool_call("add", a=2, b=3), '{"total": 5}'
    script = Script(calling, answer, calling, answer)
    command = f"{environment('openai-agents')}/bin/python {Path(__file__).with_name('sdk_agent.py')}"
    samples = play_once(tmp_path, script, {"agent.command": command, "agent.retries": 0})
    trace = trace_of(tmp_path, samples[0])
    assert trace["exit_status"] == 0, trace["stderr"]
    assert json.loads(samples[0].response) == {"totals": [5, 5], "trace": "NoOpTrace"}
    assert '"total"' in script.context(0) and script.context(1).endswith("<|s|>tool\n5<|e|><|s|>assistant\n")
    assert [sum(sample.loss_mask) for sample in samples] == [sum(len(each.ids) for each in script.requests[:2])] * 2
