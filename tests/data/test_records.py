"""The shapes of records, from the fields as saved to the example that is stored."""

import copy
import json
import math
import random

import numpy as np
import pytest

from miles.config.inputs import DataConfig, RewardConfig
from miles.data.keys import lookup
from miles.data.literals import decoded
from miles.data.problems import BadRecord
from miles.data.records import Fields
from miles.rewards import Grader


def turn(role, content, **others):
    return {"role": role, "content": content, **others}


ASK, FOUR, BRIEF = turn("user", "2 + 2?"), turn("assistant", "It is 4."), turn("system", "Be brief.")
ADD = {"name": "add", "parameters": {"type": "object"}}
CALL = {"name": "add", "arguments": {"x": 2}}
BUILT_IN = Grader(RewardConfig(function="exact")).check_record


def plug_in(label, metadata):
    return None


def read(record, supervised=False, check=BUILT_IN, **options):
    return Fields(DataConfig(**options), supervised, check).example(copy.deepcopy(record))


@pytest.mark.parametrize(
    ("record", "key", "value"),
    [
        ({"a": {"b": {"c": 1}}}, "a.b.c", 1),
        ({"a": {"b": 1}, "a.b": 2}, "a.b", 2),
        ({"a": {"b.c": {"d": 3}}}, "a.b.c.d", 3),
        ({"Extra Info": {"Level": 4}}, "extra_info.level", 4),
        ({"a": [{"b": 5}, {"b": 6}]}, "a.0.b", 5),
        ({"a": [{"b": 5}, {"b": 6}]}, "a[-1].b", 6),
        ({"a": '{"b": [7]}'}, "a.b.0", 7),
        ({"a": "{'b': array(['x', 'y'], dtype=object)}"}, "a.b", ["x", "y"]),
        ({"a": {"b": "[1]"}}, "a.b", "[1]"),
        ({"a": [1]}, "a.1", None),
        ({"a": "text"}, "a.0", None),
        ({"a": None}, "a.b", None),
    ],
)
def test_a_key_reaches_any_depth(record, key, value):
    assert lookup(record, key) == value


def test_every_option_takes_a_dotted_key_and_leaves_its_field_in_the_metadata():
    row = {"q": [ASK], "gold": ["4"], "tools": [ADD], "info": {"level": 1}}
    keys = {"prompt_key": "row.q", "label_key": "row.gold.0", "tools_key": "row.tools", "metadata_key": "row.info"}
    for saved in (row, json.dumps(row), repr(row)):
        assert read({"row": saved}, **keys) == ([ASK], "4", {"row": saved, "level": 1, "tools": [ADD]}, [ADD])
    assert read({"row": row}, prompt_template="{row.q[0].content} ({row.info.level})")[0] == "2 + 2? (1)"
    assert read({"messages": [ASK, FOUR]}, label_key="messages.-1.content")[1] == "It is 4."


def test_a_verl_record_needs_no_options():
    others = {"data_source": "sums", "reward_model": {"ground_truth": "4"}, "extra_info": {"index": 0}}
    record = {"prompt": [ASK]} | others
    assert read(record) == ([ASK], "4", others, None)
    assert read(record, check=plug_in) == ([ASK], None, others, None)
    assert read(record, check=plug_in, label_key="reward_model.ground_truth") == read(record)


def test_sharegpt_is_read_with_its_system_tools_and_calls():
    said = [("human", "2 + 2?"), ("gpt", "Wait."), ("function_call", json.dumps(CALL)), ("observation", "4")]
    turns = [{"from": who, "value": text} for who, text in [*said, ("gpt", "It is 4.")]]
    prompt, _, _, tools = read({"conversations": turns, "system": "Be brief.", "tools": json.dumps([ADD])}, True)
    calls = [{"type": "function", "function": CALL}]
    assert prompt == [BRIEF, ASK, turn("assistant", "Wait.", tool_calls=calls), turn("tool", "4"), FOUR]
    assert tools == [{"type": "function", "function": ADD}]


def test_openais_older_calls_become_tool_calls():
    chat = [ASK, turn("assistant", None, function_call=CALL), turn("function", {"sum": 4}, name="add"), FOUR]
    prompt, _, _, tools = read({"messages": chat, "functions": [ADD]}, True)
    assert prompt[1] == turn("assistant", "", tool_calls=[{"type": "function", "function": CALL}])
    assert (prompt[2], tools) == (turn("tool", '{"sum": 4}', name="add"), [{"type": "function", "function": ADD}])


@pytest.mark.parametrize(
    ("role", "aliases"),
    [
        ("system", ["System", "developer"]),
        ("user", ["human", "USER", " Human"]),
        ("assistant", ["gpt", "Assistant", "model", "AI"]),
        ("tool", ["ipython", "function", "observation", "tool_response"]),
    ],
)
def test_roles_have_one_spelling(role, aliases):
    assert read({"prompt": [turn(alias, "a") for alias in aliases]})[0] == [turn(role, "a")] * len(aliases)


@pytest.mark.parametrize("options", [{}, {"prompt_key": "instruction", "label_key": "output"}, {"prompt_key": "input"}])
def test_both_halves_of_an_alpaca_prompt_reach_the_model(options):
    record = {"instruction": "Translate to French.", "input": "Hello", "output": "Bonjour"}
    assert read(record, True, **options)[:2] == ("Translate to French.\n\nHello", "Bonjour")
    for blank in ("", " ", None, math.nan):
        assert read(record | {"input": blank}, True, **options)[:2] == ("Translate to French.", "Bonjour")


@pytest.mark.parametrize("name", ["answer", "Ground Truth", "solution"])
def test_a_reply_beside_an_answer_is_learned_but_is_no_label_to_compare_with(name):
    record = {"prompt": "2 + 2?", "response": "It is 5.", name: "4"}
    assert read(record)[1] is None
    assert read(record, True)[1] == "It is 5."


@pytest.mark.parametrize("reply", ["response", "output"])
def test_the_context_of_an_instruction_reaches_the_model(reply):
    assert read({"instruction": "Who?", "context": "Al ran.", reply: "Al"}, True)[:2] == ("Who?\n\nAl ran.", "Al")


def test_a_template_that_leaves_out_alpacas_input_gets_a_warning(caplog):
    assert read({"instruction": "a", "input": ""}, prompt_template="{instruction}")[0] == "a" and not caplog.text
    assert read({"instruction": "a", "input": "b"}, prompt_template="{instruction}")[0] == "a"
    assert "leaves out {input}" in caplog.text


def test_system_and_history_fields_join_the_prompt_once():
    earlier = [turn("user", "Hi"), turn("assistant", "Hello")]
    for history in ([["Hi", "Hello"]], "[('Hi', 'Hello')]", earlier):
        assert read({"instruction": "2 + 2?", "system": "Be brief.", "history": history})[0] == [BRIEF, *earlier, ASK]
    whole = [BRIEF, *earlier, ASK]
    assert read({"prompt": whole, "system_prompt": "Be brief.", "history": earlier})[0] == whole


@pytest.mark.parametrize("save", [list, json.dumps, repr, lambda turns: str(np.array(turns))])
def test_messages_are_read_however_they_were_saved(save):
    chat = [{"name": "Al", "content": 'It\'s "2" + 2?\n', "role": "user"}, FOUR]
    assert read({"prompt": save(chat)})[0] == chat
    assert read({"prompt": save([ASK]), "completion": save([FOUR])}, True)[:2] == ([ASK, FOUR], None)


@pytest.mark.parametrize("label", [FOUR, [FOUR], json.dumps(FOUR), [ASK, FOUR], [{"from": "gpt", "value": "It is 4."}]])
def test_a_label_of_messages_is_learned_or_compared_as_their_text(label):
    record = {"prompt": "2 + 2?", "chosen": label}
    assert read(record, True, label_key="chosen") == ([ASK, FOUR], None, {}, None)
    assert read(record, label_key="chosen")[:2] == ("2 + 2?", "It is 4.")
    assert read(record, check=plug_in, label_key="chosen")[1] == label


def test_a_named_label_of_messages_is_learned(load, tokenizer):
    prompts = load(records=[{"prompt": [ASK], "completion": [FOUR]}], supervised=True, label_key="completion")
    assert tokenizer.decode(prompts.sample(0).response_ids) == "It is 4.<|end|>"


def test_a_whole_chat_beside_its_first_question_is_learned():
    assert read({"prompt": "2 + 2?", "messages": [ASK, FOUR]}, True)[0] == [ASK, FOUR]


@pytest.mark.parametrize("mark", [{"weight": 0.0}, {"weight": "0"}, {"step_loss_mask": 0}, {"train": False}])
def test_a_turn_that_is_not_to_be_learned_has_weight_0(mark):
    wrong = turn("assistant", "5", **mark)
    prompt = read({"messages": [ASK, wrong, ASK, FOUR]}, True)[0]
    assert [repr(message.get("weight")) for message in prompt] == ["None", "0", "None", "None"]


def test_a_template_field_may_be_blank_only_if_it_says_so():
    assert read({"q": "a", "hint": None}, prompt_template="{q}{hint?}{other?}")[0] == "a"
    assert read({"Why?": "a"}, prompt_template="{why?}")[0] == "a"
    assert read({"instruction": "a", "input": ""}, prompt_template="{instruction}\n{input}")[0] == "a\n"
    for blank in ("", " ", None, math.nan):
        with pytest.raises(BadRecord, match=r'"q" is blank.*\{q\?\}'):
            read({"q": blank}, prompt_template="Solve: {q}")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [ASK, turn("narrator", "a")]}, "message 2 has the role 'narrator'"),
        ({"prompt": "a", "label": [turn("narrator", "a")]}, "in the label, message 1 has the role"),
        ({"messages": [ASK, FOUR | {"weight": 0.5}]}, 'message 2 has "weight": 0.5'),
        ({"messages": [ASK, FOUR | {"weight": 0}], "label": "4"}, "marked as not to be learned"),
        ({"prompt": "a", "completion": [turn("assistant", "")]}, "every assistant turn is empty"),
        ({"prompt": "a", "label": math.nan}, "no assistant turn or label"),
        ({"prompt": "a", "output": "b", "response": "c"}, "set data.label_key"),
        ({"messages": [ASK], "conversations": [ASK]}, "could each be the prompt"),
        ({"messages": [BRIEF, ASK, FOUR], "system": "Be long."}, "system message differ"),
        ({"prompt": repr([ASK, FOUR])[:-9]}, "a valid list of messages"),
        ({"prompt": repr([turn("user", "[{}] is?"), FOUR])[:-9]}, "a valid list of messages"),
        ({"prompt": '[{"said": "a", "role": "user"}]'}, "a valid list of messages"),
        ({"conversations": '[{"from": "customer", "value": "a"}]'}, "has the role 'customer'"),
        ({"conversation": "Human: a"}, "is not a list of messages"),
        ({"messages": [ASK, turn("function_call", "add(2)")]}, "the call in message 2"),
    ],
)
def test_a_record_that_cannot_be_learned_as_meant_is_refused(record, message):
    with pytest.raises(BadRecord, match=message):
        read(record, True)


@pytest.mark.parametrize("supervised", [False, True])
@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "a", "label": "b", "input": "stdin", "output": "c", "system": "", "history": "smoker"},
        {"prompt": '[{"from": "Paris", "value": 3}]', "label": '{"role": "user", "content": "x"}'},
        {"prompt": "Al cut it.", "label": '[{"role": "Agent", "text": "Al"}, {"role": "Tool", "text": "knife"}]'},
        {"prompt": "[{'name': 'Al', 'role': 'admin'}] Who?", "label": [{"name": "Al"}], "messages": [ASK, FOUR]},
        {"prompt": [{"content": "a", "role": "user", "weight": 0}, FOUR | {"step_loss_mask": 1}], "label": 0},
    ],
)
def test_what_only_resembles_a_known_shape_is_stored_as_it_is(record, supervised):
    prompt, label, *others = record.items()
    assert json.dumps(read(record, supervised)) == json.dumps([prompt[1], label[1], dict(others), None])


def random_value(rng, depth=0):
    if depth < 3 and rng.random() < 0.5:
        items = [random_value(rng, depth + 1) for _ in range(rng.randrange(4))]
        return items if rng.random() < 0.5 else {f"k{n}": item for n, item in enumerate(items)}
    text = "".join(rng.choices("a '\"\\\n,:[]{}é\0", k=rng.randrange(6)))
    return rng.choice([text, text, rng.randrange(-99, 99), rng.random() * 1e-7, None, True])


def test_what_python_prints_is_read_back_and_a_part_of_it_stays_text():
    rng = random.Random(0)
    for _ in range(2000):
        value = [random_value(rng), random_value(rng)]
        text = repr(value)
        assert decoded(text) == value
        cut = text[: rng.randrange(len(text))]
        assert decoded(cut) == cut
