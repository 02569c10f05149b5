"""Each family's thinking and tool calls, from the sampled tokens to a client and back."""

import json
from dataclasses import replace

import pytest

from miles.chat.codec import Chat, Question
from miles.chat.glm_calls import read_calls
from miles.chat.tool_calls import split_calls
from miles.sample import Sample
from tests.agents.test_gateway import (
    HELLO,
    THINKING,
    WHOLE_AND_STREAMED,
    ask_anthropic,
    ask_openai,
    ask_responses,
    in_a_loop,
    served,
)
from tests.support.chat_formats import ARGUMENTS, CALLERS, FORMATS, NULL_BESIDE_CALLS, SCHEMA, THINKERS, THOUGHT, TOOLS

ANTHROPIC_TOOLS = [{"name": "weather", "description": "Now.", "input_schema": SCHEMA["parameters"]}]
QUESTION = Question(HELLO, TOOLS, "", None, [], False)
CALL = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": json.dumps(ARGUMENTS)}}


async def openai_turn(s, stream, history, has_tools):
    """The thinking, the text and the calls of one reply, which joins `history` with the answer to it."""
    message = (await ask_openai(s, stream, history, tools=TOOLS if has_tools else [])).choices[0].message
    calls = message.tool_calls or []
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Sunny"} for call in calls]
    history += [message.model_dump(), *(results or HELLO)]
    parsed = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
    return getattr(message, "reasoning_content", "").strip(), message.content.strip(), parsed


async def anthropic_turn(s, stream, history, has_tools):
    tools = ANTHROPIC_TOOLS if has_tools else []
    blocks = (await ask_anthropic(s, stream, history, tools=tools, thinking=THINKING)).content
    calls = [block for block in blocks if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"} for call in calls]
    history += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results or "Hi"}]
    thinking, text = ("".join(getattr(block, kind, "") for block in blocks).strip() for kind in ("thinking", "text"))
    return thinking, text, [(call.name, call.input) for call in calls]


async def responses_turn(s, stream, history, has_tools):
    reply = await ask_responses(s, stream, history, tools=[{"type": "function"} | SCHEMA] if has_tools else [])
    calls = [item for item in reply.output if item.type == "function_call"]
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"} for call in calls]
    history += [*reply.output, *(results or HELLO)]
    thinking = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
    return thinking.strip(), reply.output_text.strip(), [(call.name, json.loads(call.arguments)) for call in calls]


EACH_API = pytest.mark.parametrize("turn", [openai_turn, anthropic_turn, responses_turn])


def decoded(name, reply, question=QUESTION, cut=False):
    tokenizer = FORMATS[name].tokenizer()
    chat, ids = Chat(tokenizer, {}, {}), tokenizer.encode(reply)
    return chat.decode(question, chat.encode(question), ids, ended=ids[-1] in FORMATS[name].end_ids(), cut=cut)


def encoded(chat_format, messages, **changes):
    tokenizer = chat_format.tokenizer()
    return tokenizer.decode(Chat(tokenizer, {}, {}).encode(replace(QUESTION, messages=messages, **changes)))


@EACH_API
@WHOLE_AND_STREAMED
@pytest.mark.parametrize("name", CALLERS)
@in_a_loop
async def test_a_call_reaches_the_client_and_its_result_extends_the_sampled_tokens(name, stream, turn):
    each, history = FORMATS[name], list(HELLO)
    thought = THOUGHT if each.thinking else ""
    async with served(each.thinking + each.call, each.thinking + each.answer, chat_format=each) as s:
        assert await turn(s, stream, history, True) == (thought, "One moment.", [("weather", ARGUMENTS)])
        assert await turn(s, stream, history, True) == (thought, "12", [])
        assert "weather" in s.script.context(0)
        assert all(s.script.context(1).count(text) == 1 for text in (thought or "Hi", "One moment.", "Zürich", "Sunny"))
        # gpt-oss's template writes a call otherwise than the model does.
        assert len(s.session.trace.samples(Sample(""))) == (2 if name == "gpt-oss" else 1)


@EACH_API
@pytest.mark.parametrize("name", FORMATS)
@in_a_loop
async def test_a_users_next_message_extends_the_sampled_tokens_unless_the_template_drops_thinking(name, turn):
    each, history = FORMATS[name], list(HELLO)
    keeps_turn = not each.thinking or name in ("smollm3", "olmo-3-think")
    async with served(each.thinking + each.answer, chat_format=each) as s:
        for _ in range(2):
            assert await turn(s, False, history, False) == (THOUGHT if each.thinking else "", "12", [])
        assert len(s.session.trace.samples(Sample(""))) == (1 if keeps_turn else 2)


@pytest.mark.parametrize("name", THINKERS)
def test_a_reply_that_is_cut_off_while_thinking_has_no_text(name):
    answer = decoded(name, FORMATS[name].thinking.partition(THOUGHT)[0] + THOUGHT, cut=True)
    assert (answer.thinking.strip(), answer.text, answer.finish) == (THOUGHT, "", "length")


@pytest.mark.parametrize("name", ["qwen3.5", "glm-4.7"])
def test_a_reply_is_all_text_when_the_client_turns_thinking_off(name):
    answer = decoded(name, FORMATS[name].answer, replace(QUESTION, thinking=False))
    assert (answer.thinking, answer.text) == ("", "12")


@pytest.mark.parametrize("name", CALLERS)
def test_a_call_that_is_cut_off_or_names_another_tool_is_text(name):
    reply = FORMATS[name].thinking + FORMATS[name].call
    half = reply.partition("ich")[0]
    for answer in decoded(name, half, cut=True), decoded(name, half), decoded(name, reply.replace("weather", "other")):
        assert not answer.tool_calls and "Zür" in answer.text


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next", "glm-4.5", "deepseek-v3.1", "kimi-k2"])
def test_a_bad_call_after_a_good_one_makes_the_reply_text(name):
    first, call = FORMATS[name].thinking + FORMATS[name].call, FORMATS[name].call.replace("Zürich", "Bern!")
    for second in call.partition("!")[0], call.replace("weather", "other"):
        answer = decoded(name, first + second)
        assert not answer.tool_calls and "Zürich" in answer.text and "Bern" in answer.text


@pytest.mark.parametrize(
    ("parser", "form"),
    [
        ("qwen", 'As {"name": 1} is. <tool_call>FIRST</tool_call>\n<tool_call>\nSECOND\n</tool_call>'),
        ("llama3", "FIRST; SECOND"),
        ("llama3", 'As {"name": 1} is. <|python_tag|>FIRST;SECOND'),
        ("mistral", "[TOOL_CALLS][FIRST, SECOND]"),
    ],
)
def test_a_call_in_json_is_never_dropped_beside_a_good_one(parser, form):
    arguments = {"city": 'a <tool_call> {"name": 1}; {', "days": [{"name": "x"}, {"name": "y"}]}
    good = json.dumps({"name": "weather", "arguments": arguments})
    calls = split_calls(parser, form.replace("FIRST", good).replace("SECOND", good), TOOLS)[1]
    assert [call.arguments for call in calls] == [arguments] * 2
    for bad in good.replace("weather", "other"), '{"name": "weather", "arguments": {x}}', '{"tool": "weather"}', '{"na':
        for first, second in (good, bad), (bad, good):
            reply = form.replace("FIRST", first).replace("SECOND", second)
            assert split_calls(parser, reply, TOOLS) == (reply, [])


def test_llama_may_write_a_call_as_python_prints_it():
    text, [call] = split_calls("llama3", "{'name': 'weather', 'parameters': {'days': None}}; Wait.", TOOLS)
    assert (text, call.arguments) == ("Wait.", {"days": None})


def test_a_call_of_mistrals_compact_form_is_never_dropped_beside_a_good_one():
    good = '[TOOL_CALLS]weather[ARGS]{"days": 2}'
    assert len(split_calls("mistral", good * 2, TOOLS)[1]) == 2
    for reply in good + good[:-1], good.replace("weather", "other") + good:
        assert split_calls("mistral", reply, TOOLS) == (reply, [])


def test_a_thinking_tag_in_an_argument_is_text_when_thinking_is_off():
    reply = FORMATS["glm-4.7"].call.replace("Zürich", "<think>x</think>")
    [call] = decoded("glm-4.7", reply, replace(QUESTION, thinking=False)).tool_calls
    assert call.arguments["city"] == "<think>x</think>"


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "null"]}, "1.10", "1.10"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, '"q"', '"q"'),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        (True, "[1]", [1]),
    ],
)
def test_glms_argument_has_the_type_that_its_schema_allows(schema, text, value):
    reply = f"<tool_call>w<arg_key>a</arg_key><arg_value>{text}</arg_value></tool_call>"
    assert read_calls(reply, {"w": {"parameters": {"properties": {"a": schema}}}}) == ("", [("w", {"a": value})])


@pytest.mark.parametrize("name", ["gemma-3", "olmo-3-think"])
def test_tools_get_a_warning_where_the_template_has_no_form_for_them(name, caplog):
    assert "weather" not in encoded(FORMATS[name], HELLO) and "no known form" in caplog.text


@pytest.mark.parametrize("name", ["glm-4.5", "glm-4.7"])
@pytest.mark.parametrize("text", ['"a"', "1.10", "true", '{"a":1}\n', " a\\nb "])
def test_a_string_that_looks_like_json_reaches_the_tool_as_glm_wrote_it(name, text):
    [call] = decoded(name, FORMATS[name].thinking + FORMATS[name].call.replace("Zürich", text)).tool_calls
    assert call.arguments == {"city": text, "days": 2}


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.weather<|constrain|>json",
        "<|channel|>analysis to=functions.weather code",
        " to=functions.weather<|channel|>commentary json",
    ],
)
def test_a_harmony_call_is_read_wherever_its_header_names_the_tool(header):
    answer = decoded("gpt-oss", f'{header}<|message|>{{"days": 2}}<|call|>')
    assert (answer.thinking, answer.text, answer.tool_calls[0].arguments) == ("", "", {"days": 2})


@pytest.mark.parametrize(
    ("reply", "thinking", "text"),
    [
        ("<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>fin", "a", ""),
        ("<|channel|>analysis<|message|>a<|channel|>final<|message|>b", "a", "b"),
        ("<|channel|>final <|constrain|>json<|message|>{}<|return|>", "", "{}"),
        ("<|channel|>commentary to=functions.weather<|message|>[1]<|call|>", "", "to=weather [1]"),
        ("No header.", "", "No header."),
        ("<|channel|>final It is 4", "", "It is 4"),
        ("<|channel|>analysis<|message|>a<|end|>It is 4", "a", "It is 4"),
    ],
)
def test_no_harmony_marker_reaches_the_client(reply, thinking, text):
    answer = decoded("gpt-oss", reply)
    assert (answer.thinking, answer.text, answer.tool_calls) == (thinking, text, [])


def test_a_begun_harmony_answer_goes_on_in_the_final_channel():
    begun = [*HELLO, {"role": "assistant", "content": "It is", "reasoning_content": THOUGHT}]
    assert encoded(FORMATS["gpt-oss"], begun, continues=True).endswith(
        f"{FORMATS['gpt-oss'].thinking}<|channel|>final<|message|>It is"
    )
    assert decoded("gpt-oss", " 12<|end|>", replace(QUESTION, messages=begun, continues=True)).text == " 12"


@pytest.mark.parametrize(
    ("calls", "arguments"),
    [
        ("weather()\nweather(days=2,)", [{}, {"days": 2}]),
        ("weather(city='a), \"b', days=None)", [{"city": 'a), "b', "days": None}]),
        ('weather(from={"a": [true, null]}, -i="x=\\"1\\"\\n")', [{"from": {"a": [True, None]}, "-i": 'x="1"\n'}]),
        ("weather(days=1 + x)", []),
        ("weather(2)", []),
        ("weather()\nweather(days=", []),
        ("weather()</function_calls><function_calls>weather(days=2)", [{}, {"days": 2}]),
    ],
)
def test_olmos_calls_take_json_and_pythons_literals(calls, arguments):
    answer = decoded("olmo-3", f"<function_calls>{calls}</function_calls>")
    assert [call.arguments for call in answer.tool_calls] == arguments and bool(answer.text) != bool(arguments)


def test_kimis_calls_are_numbered_through_the_chat_and_results_follow_them():
    def exchange(*ids):
        results = [{"role": "tool", "tool_call_id": each, "content": each} for each in reversed(ids)]
        return [{"role": "assistant", "tool_calls": [CALL | {"id": each} for each in ids]}, *results]

    text = encoded(FORMATS["kimi-k2"], [*HELLO, *exchange("a"), *exchange("a", "b")])
    for number, result in enumerate("aab"):
        assert f"begin|>functions.weather:{number}<|" in text and f"of functions.weather:{number}\n{result}" in text


@pytest.mark.parametrize("name", ["deepseek-v3", "deepseek-v3.1"])
def test_deepseek_is_told_of_its_tools_with_an_example_that_the_gateway_reads(name):
    text = encoded(FORMATS[name], [{"role": "system", "content": "Be brief."}, *HELLO])
    assert text.index("Be brief.") < text.index(json.dumps(SCHEMA)) < text.index("Hi")
    [call] = decoded(name, text.partition("Hi")[0].replace("NAME", "weather")).tool_calls
    assert call.arguments == {"PARAMETER": "VALUE"}


def test_a_call_stays_in_the_history_under_a_template_that_shows_it_only_beside_null():
    calling = {"role": "assistant", "content": "One moment.", "tool_calls": [CALL]}
    assert "Zürich" in encoded(NULL_BESIDE_CALLS, [*HELLO, calling, {"role": "tool", "content": "Sunny"}])
