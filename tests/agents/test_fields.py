"""Whatever a client sends is honoured, refused by name, or named in the log."""

import json

from pydantic import BaseModel

from miles.agents.gateway import fields, openai_api
from miles.chat.codec import Chat
from tests.agents.test_gateway import (
    ANTHROPIC_TOOLS,
    HELLO,
    OPENAI_TOOLS,
    WHOLE_AND_STREAMED,
    ask_anthropic,
    ask_openai,
    ask_responses,
    assert_one_sample_with_both_replies,
    in_a_loop,
    served,
)
from tests.agents.test_responses import TOOLS
from tests.support.chat import byte_tokenizer, tool_call

CHAT, MESSAGES, RESPONSES = "v1/chat/completions", "v1/messages", "v1/responses"
TWO_CALLS = tool_call("weather", city="Bern") + "\n" + tool_call("weather", city="Rome")


def holding(*parts):
    return [{"role": "user", "content": list(parts)}]


REFUSED = [
    *((route, {"made_up": 1}, "made_up is not supported") for route in (CHAT, MESSAGES, RESPONSES)),
    *(
        (route, {"tools": [{"type": "web_search"}]}, "tools[0] has the type 'web_")
        for route in (CHAT, MESSAGES, RESPONSES)
    ),
    (CHAT, {"n": 2}, "n can only be 1"),
    (CHAT, {"top_logprobs": 5}, "top_logprobs can only be 0"),
    (CHAT, {"logit_bias": {"1": 5}}, "logit_bias"),
    (CHAT, {"stop": 5}, "stop is not understood"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs.chat_template"),
    (CHAT, {"messages": [HELLO[0] | {"audio": {"id": "a"}}]}, "messages[0].audio"),
    (CHAT, {"messages": holding({"type": "image_url"})}, "messages[0].content[0] is of type image_url"),
    (CHAT, {"tools": OPENAI_TOOLS * 2}, "two that are named 'weather'"),
    (CHAT, {"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice names 'f'"),
    (MESSAGES, {"mcp_servers": [{}]}, "mcp_servers"),
    (MESSAGES, {"tools": [{"name": "f"}]}, "tools[0] has no input_schema"),
    (MESSAGES, {"messages": holding({"type": "document", "source": {"type": "url"}})}, "source has the type 'url'"),
    (MESSAGES, {"messages": holding({"type": "tool_result", "content": [{"type": "image"}]})}, "of type image"),
    (RESPONSES, {"background": True}, "background can only be false"),
    (RESPONSES, {"include": ["reasoning.made_up"]}, "include is not understood"),
    (RESPONSES, {"conversation": "c"}, "conversation"),
    (RESPONSES, {"input": []}, "input is empty"),
    (RESPONSES, {"input": ["Hi"]}, "input[0] is not understood"),
    (RESPONSES, {"input": holding({"type": "input_image"})}, "input[0].content[0] is of type input_image"),
    (RESPONSES, {"input": [{"type": "reasoning", "encrypted_content": "gAAA"}]}, "input[0].encrypted_content"),
    (RESPONSES, {"input": [{"id": "msg_1"}]}, "no item 'msg_1'"),
]


class Capital(BaseModel):
    city_name: str


@in_a_loop
async def test_what_cannot_be_honoured_is_refused_by_name(caplog):
    async with served() as s:
        for route, sent, words in REFUSED:
            reply = await s.plain.post(route, json={"input" if route == RESPONSES else "messages": HELLO} | sent)
            assert reply.status_code == 400 and words in reply.json()["error"]["message"], reply.text
        assert (s.session.failure, s.script.requests) == (None, [])
    assert ["made_up" in message for message in caplog.messages] == [True]


@in_a_loop
async def test_what_the_run_overrules_is_named_once_and_what_is_empty_or_inert_passes(caplog):
    fields.overrule.cache_clear()
    async with served() as s:
        for _ in range(2):
            await ask_openai(s, temperature=0, user="me", n=1, reasoning_effort="low", extra_body={"audio": None})
    assert [message.partition(",")[0] for message in caplog.messages] == [
        "The agent sends `temperature`",
        "The agent sets an effort",
    ]


@in_a_loop
async def test_the_model_is_shown_the_schema_of_its_reply():
    async with served('{"city_name": "Bern"}') as s:
        chat = await s.first.chat.completions.parse(model="any", messages=HELLO, response_format=Capital)
        response = await s.first.responses.parse(model="any", input="Hi", text_format=Capital)
        message = await s.second.messages.parse(model="any", messages=HELLO, max_tokens=99, output_format=Capital)
        parsed = [chat.choices[0].message.parsed, response.output_parsed, message.parsed_output]
        assert parsed == [Capital(city_name="Bern")] * 3
        assert all('"required": ["city_name"]' in s.script.context(number) for number in range(3))
        await ask_openai(s, messages=[*HELLO, chat.choices[0].message, *HELLO], response_format={"type": "json_object"})
        assert "as JSON" in s.script.context(3)


@in_a_loop
async def test_a_client_that_wants_one_call_gets_one():
    async with served(TWO_CALLS) as s:
        assert len((await ask_openai(s, tools=OPENAI_TOOLS)).choices[0].message.tool_calls) == 2
        one = {"type": "auto", "disable_parallel_tool_use": True}
        replies = [
            (await ask_openai(s, tools=OPENAI_TOOLS, parallel_tool_calls=False)).choices[0].message.tool_calls,
            (await ask_responses(s, tools=TOOLS, parallel_tool_calls=False)).output,
            (await ask_anthropic(s, tools=ANTHROPIC_TOOLS, tool_choice=one)).content,
        ]
        assert all(len(calls) == 1 and "Bern" in str(calls) for calls in replies)
        assert ["at most one tool call" in s.script.context(number) for number in range(4)] == [False, *[True] * 3]


@in_a_loop
async def test_a_forced_tool_is_the_only_one_shown_and_the_model_is_told_to_call_it():
    named, other = {"name": "weather"}, {"name": "other"}
    async with served() as s:
        tools = [*OPENAI_TOOLS, {"type": "function", "function": other}]
        await ask_openai(s, tools=tools, tool_choice={"type": "function", "function": named})
        allowed = {"mode": "required", "tools": [{"type": "function", "function": named}]}
        await ask_openai(s, tools=tools, tool_choice={"type": "allowed_tools", "allowed_tools": allowed})
        await ask_responses(s, tools=[*TOOLS, {"type": "function"} | other], tool_choice={"type": "function"} | named)
        tools = [*ANTHROPIC_TOOLS, other | {"input_schema": {}}]
        await ask_anthropic(s, tools=tools, tool_choice={"type": "tool"} | named)
        [context] = set(map(s.script.context, range(4)))
        assert "You must call weather" in context and "other" not in context


@WHOLE_AND_STREAMED
@in_a_loop
async def test_logprobs_are_those_of_the_sampled_tokens(stream):
    async with served("Hi") as s:
        chat = (await ask_openai(s, stream, logprobs=True)).choices[0].logprobs.content
        response = await ask_responses(s, stream, include=["message.output_text.logprobs"])
        for found in (chat, response.output[0].content[0].logprobs):
            expected = list(zip("Hi", s.script.requests[0].logprobs, strict=False))
            assert [(each.token, each.logprob) for each in found] == expected


@in_a_loop
async def test_no_effort_turns_thinking_off_and_thinking_that_was_not_asked_for_is_not_a_block():
    async with served("<think>Hm.</think>Hello.") as s:
        await ask_openai(s, reasoning_effort="none")
        await ask_responses(s, reasoning={"effort": "none"})
        assert all(s.script.context(number).endswith("<think></think>") for number in range(2))
        assert [block.text for block in (await ask_anthropic(s)).content] == ["Hello."]
        assert s.session.messages[-1]["reasoning_content"] == "Hm."


def test_a_text_may_have_an_id_as_langchains_blocks_do():
    [message] = openai_api.read({"messages": holding({"type": "text", "text": "Hi", "id": "lc_1"})}).messages
    assert message["content"] == [{"type": "text", "text": "Hi"}]


def test_an_effort_reaches_a_template_that_has_one():
    tokenizer, asked = byte_tokenizer(), openai_api.read({"messages": HELLO, "reasoning_effort": "low"})
    chat = Chat(tokenizer, {"chat_template": "{{ reasoning_effort }} {{ messages[0].content }}"}, {})
    assert tokenizer.decode(chat.encode(asked)) == "low Hi"


@in_a_loop
async def test_anthropics_own_tools_are_shown_and_a_failed_result_says_so():
    tools = [{"type": "bash_20250124", "name": "bash"}, {"type": "text_editor_20250728", "name": "edit"}]
    async with served(tool_call("bash", command="ls")) as s:
        [call] = (await ask_anthropic(s, tools=tools)).content
        assert (call.name, call.input, "old_str" in s.script.context(0)) == ("bash", {"command": "ls"}, True)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "No ls.", "is_error": True}
        await ask_anthropic(s, messages=[*HELLO, {"role": "assistant", "content": [call]}, *holding(result)])
        assert "<|s|>tool\nError: No ls.<|e|>" in s.script.context(1)


@WHOLE_AND_STREAMED
@in_a_loop
async def test_openais_older_functions_are_called(stream):
    functions = [OPENAI_TOOLS[0]["function"]]
    async with served(tool_call("weather", city="Bern"), "Fine.") as s:
        [choice] = (await ask_openai(s, stream, functions=functions)).choices
        assert (choice.finish_reason, choice.message.function_call.arguments) == ("function_call", '{"city": "Bern"}')
        result = {"role": "function", "name": "weather", "content": "Sunny"}
        await ask_openai(s, stream, [*HELLO, choice.message, result], functions=functions)
        assert_one_sample_with_both_replies(s)


@in_a_loop
async def test_chat_completions_call_a_custom_tool():
    tools = [{"type": "custom", "custom": {"name": "run"}}]
    async with served(tool_call("run", input="print(1)"), "Fine.") as s:
        message = (await ask_openai(s, tools=tools)).choices[0].message
        assert message.tool_calls[0].custom.input == "print(1)"
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Sunny"}
        await ask_openai(s, messages=[*HELLO, message, result], tools=tools)
        assert_one_sample_with_both_replies(s)


@in_a_loop
async def test_a_text_document_and_arguments_that_are_not_json_reach_the_model():
    source = {"type": "text", "media_type": "text/plain", "data": "Grass is green."}
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{city: Bern"}}
    async with served() as s:
        await ask_anthropic(s, messages=holding({"type": "document", "title": "Facts", "source": source}))
        await ask_openai(s, messages=[*HELLO, {"role": "assistant", "tool_calls": [call]}, *HELLO])
        assert "Facts\nGrass is green." in s.script.context(0)
        assert json.dumps({"arguments": "{city: Bern"}) in s.script.context(1)


@WHOLE_AND_STREAMED
@in_a_loop
async def test_a_budget_of_nothing_samples_nothing_and_is_no_turn(stream):
    async with served(turns=1) as s:
        reply = await ask_anthropic(s, stream, max_tokens=0)
        assert (reply.content, reply.stop_reason, s.script.requests, s.session.turns_left) == ([], "max_tokens", [], 1)


@in_a_loop
async def test_both_clients_find_the_model():
    async with served() as s:
        assert (await s.first.models.retrieve("Qwen/Qwen3-4B")).id == "Qwen/Qwen3-4B"
        assert (await s.second.models.retrieve("policy")).display_name == "policy"
        assert [model.id async for model in s.second.models.list()] == ["policy"]
