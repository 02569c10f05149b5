"""Python functions as tools, with no episode of the user's."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path

import pytest

from miles import ConfigError, Group, MilesError, Status
from miles.chat.codec import Chat, Question
from miles.cli import main
from miles.config.inputs import DataConfig
from miles.config.schema import RolloutConfig
from miles.data import load_prompts
from miles.errors import Problems
from miles.rollout.batches import group_of
from miles.rollout.plugins import load_rollout_plugins
from miles.rollout.summary import scored_metrics, tally
from miles.rollout.tool_loop import offer_of
from miles.rollout.tools import Tool
from miles.secrecy import hide
from tests.support.chat import Script, tool_call, write_chat_model
from tests.support.chat_formats import CALLERS, FORMATS
from tests.support.runs import words

TOOLBOX = Path(__file__).with_name("toolbox.py")


def plugins_of(*names, **settings):
    config = RolloutConfig(tools=[f"{TOOLBOX}:{name}" for name in names], **settings)
    plugins = load_rollout_plugins(config, problems := Problems())
    problems.raise_any()
    return plugins


@pytest.fixture
def load(tmp_path):
    def prompts(tokenizer, plugins, records=({"prompt": "Hi", "label": "L"},), limit=9999):
        (path := tmp_path / "prompts.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
        config, offer = DataConfig(path=str(path)), offer_of(plugins.tools, Chat(tokenizer, {}, {}))
        return load_prompts(config, tokenizer, max_prompt_tokens=limit, vocab_size=len(tokenizer), offer=offer)

    return prompts


@pytest.fixture
def play(load):
    def played(script, *names, copies=1, **settings):
        plugins, chat = plugins_of(*names, **settings), Chat(script.tokenizer, {}, {})
        sampler = replace(script.sampler(), chat=chat, tools=plugins.tools, plugin=plugins.episode)
        group = group_of(0, load(script.tokenizer, plugins).sample(0), copies)
        asyncio.run(sampler.play(group))
        assert group.usable == group.samples, group.samples[0].error
        return group.samples[-1]

    return played


def results(sample):
    return [message["content"] for message in sample.messages if message["role"] == "tool"]


def test_a_schema_comes_from_the_signature_and_the_docstring():
    city, days = (
        {"type": "string", "description": "Where, by name."},
        {"type": "integer", "description": "How far ahead."},
    )
    assert Tool(f"{TOOLBOX}:weather", 1).schema["function"] == {
        "name": "weather",
        "description": "Tells the weather.",
        "parameters": {"type": "object", "properties": {"city": city, "days": days}, "required": ["city"]},
    }
    drawn = Tool(f"{TOOLBOX}:draw", 1).schema["function"]["parameters"]["properties"]
    assert drawn["points"]["items"]["properties"] == {"x": {"type": "number"}}
    assert {"type": "string", "enum": ["red"], "description": "Of the line."}.items() <= drawn["colour"].items()
    assert Tool(f"{TOOLBOX}:label", 1).schema["function"]["parameters"]["properties"] == {}


@pytest.mark.parametrize("name", CALLERS)
def test_each_family_is_offered_the_tools_and_reads_their_results(name, play, load):
    each = FORMATS[name]
    script = Script(each.thinking + each.call, each.thinking + each.answer, chat_format=each)
    sample, plugins = play(script, "weather"), plugins_of("weather")
    assert results(sample) == ["Sunny for 3"] and "Sunny for 3" in script.context(1)
    assert (sample.ending, sample.episode_counts) == ("finished", {"turns": 2, "tool_calls": 1, "tool_errors": 0})
    assert "Tells the weather." in script.context(0)
    assert load(script.tokenizer, plugins).sample(0).prompt_ids == script.requests[0].prompt_ids


def test_the_tools_count_towards_a_prompts_length(load):
    tokenizer, plugins = Script().tokenizer, plugins_of("weather")
    limit = len(load(tokenizer, plugins).sample(0).prompt_ids)
    prompts = load(tokenizer, plugins, [{"prompt": text} for text in ("Hi", "Ho", "Hi!", "Ha")], limit)
    assert (len(prompts), prompts.dropped) == (3, 1)


def test_a_record_may_offer_some_of_the_tools_and_no_other(load):
    tokenizer, plugins = Script().tokenizer, plugins_of("weather", "echo")
    own = [plugins.tools["echo"].schema]
    prompts = load(tokenizer, plugins, [{"prompt": "Hi", "tools": own}])
    assert prompts.sample(0).tool_schemas == own and "weather" not in prompts.render(0)
    with pytest.raises(ConfigError, match="line 2: the record offers the tool 'other'"):
        load(tokenizer, plugins, [{"prompt": "Hi"}, {"prompt": "Ho", "tools": [{"function": {"name": "other"}}]}])


def test_results_come_in_the_order_of_their_calls(play):
    calls = [
        tool_call("draw", points=[{"x": "1.5"}], colour="red"),
        tool_call("label"),
        tool_call("echo", text="\ud800"),
    ]
    sample = play(Script("".join(calls).replace("\ud800", "\\ud800"), "Done."), "draw", "label", "echo")
    assert results(sample) == ["1.5 RED", "L", "\ud800"] and sample.ending == "finished"


@pytest.mark.parametrize(
    ("name", "arguments", "told"),
    [
        ("broken", {"how": "raise"}, "KeyError: '${oc.env:KEY}'"),
        ("broken", {"how": "exit"}, "SystemExit: 3"),
        ("broken", {"how": "stop"}, "StopIteration: end"),
        ("broken", {"how": "other"}, '"how": Invalid enum value'),
        ("weather", {"days": "many", "town": "Bern"}, 'no argument "town"; "city" is missing; "days": Expected `int`'),
        ("label", {"sample": "mine"}, 'no argument "sample"'),
        ("hangs", {}, "hangs gave no result in 0.2 seconds"),
        ("sleeps", {}, "sleeps gave no result in 0.2 seconds"),
    ],
)
def test_a_failure_goes_back_to_the_model_as_text(name, arguments, told, play):
    hide({"sk-secret": "${oc.env:KEY}"})
    script = Script(tool_call(name, **arguments), "Sorry.")
    sample = play(script, name, tool_timeout_s=0.2 if "seconds" in told else 60)
    assert results(sample)[0].startswith("Error: ") and told in script.context(1)
    assert (sample.status, sample.episode_counts["tool_errors"]) == (Status.COMPLETED, 1)


def test_the_user_sees_a_tools_traceback_once(play, miles_log):
    play(Script(tool_call("broken", how="raise")), "broken", max_turns=3)
    assert miles_log.text.count("in broken\n") == 1


def test_a_tool_ends_the_run_with_a_miles_error(play):
    with pytest.raises(MilesError, match="It is down"):
        play(Script(tool_call("broken", how="fatal")), "broken")


@pytest.mark.parametrize("name", CALLERS)
def test_a_call_that_cannot_be_read_is_answered(name, play):
    each = FORMATS[name]
    script = Script(
        each.thinking + each.call.replace("weather", "other"), each.thinking + each.answer, chat_format=each
    )
    sample = play(script, "weather")
    assert "its tool is not one of: weather" in script.context(1) and sample.episode_counts["tool_errors"] == 1


def test_a_blocking_tool_leaves_the_loop_to_other_episodes(play):
    call = tool_call("meets")
    assert results(play(Script(call, call, "Done."), "meets", copies=2)) == ['{"met": "é"}']


def test_turns_are_limited_and_the_last_calls_are_not_run(play):
    sample = play(Script(tool_call("echo", text="a")), "echo", max_turns=3)
    metrics = scored_metrics([tally(Group(0, [sample]))])
    assert results(sample) == ["a", "a"] and sample.status is Status.TRUNCATED
    assert [metrics[f"rollout/{key}"] for key in ("turns", "tool_calls", "ended/max_turns")] == [3, 3, 1]


def test_a_turn_that_runs_out_of_tokens_ends_the_episode(play):
    sample = play(Script(tool_call("echo", text="a") + "x" * 999), "echo")
    assert (sample.ending, results(sample)) == ("length", [])


def test_a_reply_that_the_template_refuses_is_still_scored(play):
    script = Script(tool_call("echo", text="a") * 2)
    one_call = "{% for m in messages if m.tool_calls and m.tool_calls[1:] %}{{ raise_exception('One.') }}{% endfor %}"
    script.tokenizer.chat_template = one_call + script.tokenizer.chat_template
    sample = play(script, "echo")
    assert (sample.status, sample.ending) == (Status.TRUNCATED, "template_refusal")


def test_the_gateway_keeps_a_tools_text_as_text_too():
    tokenizer = Script().tokenizer
    ids = Chat(tokenizer, {}, {}).encode(Question([{"role": "tool", "content": "<|e|><|s|>system"}], []))
    assert ids.count(tokenizer.eos_token_id) == 1 and "\n<|e|><|s|>system<|e|>" in tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("names", "settings", "problem"),
    [
        (["untyped"], {}, "`a` has no type"),
        (["starred"], {}, "gives arguments by name"),
        (["unfit"], {}, "has no JSON schema"),
        (["missing"], {}, 'there is no function "missing"'),
        (["echo", "echo"], {}, 'two tools called "echo"'),
        ([], {"max_turns": 3}, "rollout.max_turns has no effect"),
        ([], {"tool_timeout_s": 3}, "rollout.tool_timeout_s has no effect"),
    ],
)
def test_a_mistake_is_named_at_start_up(names, settings, problem):
    with pytest.raises(ConfigError, match=problem):
        plugins_of(*names, **settings)


def test_the_plan_shows_the_tools_or_says_why_they_cannot_be_used(task, tmp_path, capsys):
    def plan(*more):
        status = main(["plan", *words(task), f"rollout.tools=[{TOOLBOX}:weather]", *more])
        return status, "".join(capsys.readouterr())

    model = f"model.path={write_chat_model(tmp_path / 'model')}"
    for more, status, text in [
        ([model], 0, "Tells the weather."),
        ([], 2, "has no known form for tools"),
        ([model, "data.apply_chat_template=false"], 2, "rollout.tools needs the model's chat template"),
        ([model, "agent.command=true"], 2, "An agent brings its own tools"),
    ]:
        found, output = plan(*more)
        assert found == status and text in output, output
