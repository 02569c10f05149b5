"""Named sources, from a recipe to a plan and its resume. No worker starts."""

import asyncio
import sys

import pytest

from miles.cli import main
from miles.config.entries import read_entries
from miles.config.own_settings import own_reward
from miles.config.sweep import expand
from miles.errors import ConfigError
from miles.files import json_lines
from miles.launch.request import read_request
from miles.plugins import run_config
from miles.rewards.by_source import for_set, for_source
from miles.sample import Sample, Status
from tests.support.sources import start, texts, write_mixture


@pytest.fixture
def recipe(tmp_path, task, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    return write_mixture(tmp_path / "project", task["model.path"])


@pytest.fixture
def begin(recipe):
    return lambda *overrides: start(recipe.parent / "run", recipe, *overrides)


def sets_of(plan):
    return {each.name: texts(each.prompts) for each in plan.prompts.evaluation}


def append(path, text):
    path.write_text(path.read_text() + text)


def test_each_source_is_read_in_its_own_way_and_has_a_held_out_set(begin):
    plan = begin("data.prompt_template={unused}", "data.system_prompt=t13")
    maths, chat = plan.prompts.training.by_source().values()
    assert (len(maths), maths.sample(0).source, maths.sample(0).label) == (14, "maths", "t5")
    assert (len(chat), chat.sample(0).source, chat.sample(0).label) == (8, "chat", None)
    assert maths.render(0).startswith("<bos> t13 <sep> t") and chat.render(0).startswith("<bos> t14 <sep> t15 t")
    sets = sets_of(plan)
    assert {name: len(own) for name, own in sets.items()} == {"maths": 3, "maths-holdout": 2, "chat": 2}
    assert not {*sets["maths-holdout"], *sets["chat"]} & set(texts(plan.prompts.training))
    assert for_source(for_set(plan.grader, "maths"), "maths") is for_source(plan.grader, "maths")


def test_a_prompt_that_two_sources_have_stays_on_one_side(load, write):
    first, second = (
        write([{"prompt": f"q{i}"} for i in rows], f"{rows[0]}.jsonl") for rows in (range(40), range(5, 25))
    )
    train, held = load([{"name": "a", "path": first}, {"name": "b", "path": second}]).split_holdout(0.25)
    assert not set(texts(train)) & set(texts(held)) and len(train) + len(held) == 60
    assert len(held.by_source()["a"]) >= 10 and len(held.by_source()["b"]) >= 5


def test_plan_shows_each_source_and_tries_each_reward(recipe, capsys):
    own = f"eval.path.maths.reward={recipe.parent}/rewards.py:hundred"
    assert main(["plan", str(recipe), own, "reward.function=f1", "data.revisions={org/typo: v1}"]) == 0
    output = "".join(capsys.readouterr())
    for text in (
        "maths: 14 prompts; 75% of those drawn",
        "First prompt of chat\n  <bos> t14 <sep> t15",
        "Reward of maths, tried with the label 't5'\n  't5' -> 1.0",
        "Reward of chat, tried with the label None\n  'Yes.' -> 10.0",
        "Reward of maths in evaluation, tried with the label 't5'\n  't5' -> 100.0",
        "the run's reward.function has no effect",
        "no entry reads org/typo",
    ):
        assert text in output


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.path.chat.reward=exact", "chat.csv, line 2: the exact reward needs a label"),
        ("data.path.maths.prompt_key=question", "Set its entry's prompt_key."),
        ("data.path.chat.reward=null", "data.path (chat) has no reward. Give it a `reward`, or set reward.function."),
        ("eval.path.other=builtin:addition/test", "eval.path (other) has no reward."),
        ("data.path.chat.reward=maths", "In data.path (chat): reward.function=maths is not known."),
        ("data.path.chat.reward.timout_s=1", "Did you mean reward.timeout_s?"),
        ("data.path.chat.reward.timeout_s=0", "In data.path (chat): reward.timeout_s=0.0 must be above 0."),
        ("data.path.chat.reward.token=typed", "reward.token cannot be typed in an entry."),
        ("data.path.chat.reward.url=http://me:pw@localhost:1", "reward.url holds a password"),
        ("data.path.chat.prefill=maybe", "In data.path (chat): data.prefill=maybe must be true or false."),
        ("data.path.chat.promt_key=q", "Did you mean prompt_key?"),
        ("data.path.chat.name=a/b", '"a/b" cannot name a source.'),
        ("data.path.chat.name=maths", 'two entries are named "maths", and their rewards differ.'),
        ("data.path.chat.revision=v1", "is not on the hub, so it has no revision."),
        ("data.path.code.weight=2", 'has no one entry "code". Use one of: maths, chat.'),
        ("eval.path.maths.name=sums", 'eval.path.maths is also named "sums".'),
        ("eval.holdout=10", 'leaves none of the 10 distinct prompts of "chat" to train on.'),
        ("agent.command=true agent.sandbox=none", "Move the system_prompt of data.path (chat) into it."),
    ],
)
def test_a_mistake_names_its_source_and_its_fix(begin, overrides, message):
    with pytest.raises(ConfigError) as error:
        begin(*overrides.split())
    assert message in str(error.value) and "reward.function is not set" not in str(error.value)


def test_a_sources_reward_settings_replace_the_runs():
    run = ["reward.by=kind", "reward.function={a: f1}", "reward.url=http://localhost:1", "reward.token=the-runs"]
    config = read_request(None, [*run, "reward.timeout_s=7"]).config

    def settings(reward):
        return own_reward(read_entries("data.path", {"path": "a.jsonl", "reward": reward})[0], config.reward)

    term = settings({"function": "math", "weight": 2, "on_timeout": 0})
    assert (term.function, term.by, term.on_timeout, term.timeout_s) == ({"function": "math", "weight": 2}, None, 0, 7)
    slower = settings({"timeout_s": 9})
    assert (slower.function, slower.by, slower.timeout_s, slower.token) == ({"a": "f1"}, "kind", 9, "the-runs")
    assert settings({"function": "remote", "url": "http://localhost:2"}).token is None


def test_an_entry_with_a_reward_and_no_name_is_named_after_its_file():
    paths = ["a/train.jsonl.gz", "b/train.csv", "code/*.parquet", "hf:org/gsm8k:main@test"]
    entries = read_entries("data.path", [*({"path": path, "reward": "math"} for path in paths), "plain.jsonl"])
    assert [each.name for each in entries] == ["train", "train-2", "code", "gsm8k", None]


def test_named_entries_of_a_list_are_evaluation_sets(begin, recipe):
    test = recipe.parent / "test.jsonl"
    plan = begin("eval.holdout=null", "eval.path=${data.path}")
    assert {name: len(own) for name, own in sets_of(plan).items()} == {"maths": 16, "chat": 10}
    own = f"{{name: hard, path: {test}, prompt_key: problem, label_key: answer, reward: f1, samples_per_prompt: 3}}"
    [hard] = begin("eval.holdout=null", f"eval.path=[{own}]").prompts.evaluation
    assert (hard.name, hard.settings.samples_per_prompt, hard.prompts.sample(0).source) == ("hard", 3, "hard")


def test_a_sample_that_has_lost_its_source_fails_rather_than_get_another_reward(begin):
    grader = begin().grader
    samples = [
        Sample("", "t5", source=each, response="t5", status=Status.COMPLETED) for each in ("maths", "chat", None)
    ]

    async def score():
        async with grader:
            await grader.score(samples)

    asyncio.run(score())
    assert [sample.reward for sample in samples] == [1, 10, None] and "one of: maths, chat" in samples[2].error


def test_an_agents_records_need_only_their_sources_reward(begin):
    agent = ["agent.command=true", "agent.sandbox=none", "data.path.chat.system_prompt=null"]
    with pytest.raises(ConfigError, match=r"chat\.csv, line 2: nothing scores this prompt") as error:
        begin(*agent, "data.path.chat.reward=null")
    assert len(error.value.problems) == 1 and begin(*agent).agent


def test_supervised_sources_need_no_reward_beside_a_set_that_has_one(begin):
    chat = ["data.path.chat.reward=null", "data.path.chat.label_key=topic"]
    plan = begin(*chat, "algorithm.name=sft", "eval.holdout=null")
    replies = {name: own.sample(0).response for name, own in plan.prompts.training.by_source().items()}
    assert {name: text.split()[0] for name, text in replies.items()} == {"maths": "t5", "chat": "t4"}
    assert for_source(for_set(plan.grader, "maths"), "maths").compares_to_label


def test_their_held_out_prompts_then_need_none_either(begin):
    plan = begin("data.path.chat.reward=null", "data.path.chat.label_key=topic", "algorithm.name=sft")
    assert {each.name: each.by_loss for each in plan.prompts.evaluation}.items() >= {("maths", False), ("chat", True)}


def test_a_sources_rubric_is_text_on_the_command_line(recipe):
    rubric = "Short, polite, and in 007 words: no more."
    path = read_request(str(recipe), [f"data.path.chat.reward.rubric={rubric}"]).config.data.path
    assert next(each for each in read_entries("data.path", path) if each.name == "chat").reward["rubric"] == rubric


def test_a_sweep_reaches_into_an_entry_by_its_name(recipe):
    jobs = expand(["data.path.maths.weight=1,2", "data.path.chat.reward.timeout_s=5"])
    assert list(jobs) == ["data.path.maths.weight-1", "data.path.maths.weight-2"]
    for weight, overrides in enumerate(jobs.values(), 1):
        maths, chat = read_request(recipe, overrides).config.data.path
        assert (maths["name"], maths["path"], maths["weight"]) == ("maths", str(recipe.parent / "maths"), weight)
        assert chat["reward"] == {"function": f"{recipe.parent}/rewards.py:stars", "timeout_s": 5}


def test_a_resume_refuses_what_changes_a_source_and_accepts_the_rest(begin, recipe):
    def refused(*overrides):
        with pytest.raises(ConfigError) as error:
            begin(*overrides)
        return [line.partition(":")[0].strip() for line in str(error.value).splitlines()[1:-1]]

    begin()
    assert refused("data.path.maths.reward=f1") == ["data.path (reward)"]
    assert refused("data.path.maths.system_prompt=t13") == ["data.path (system_prompt)"]
    assert refused("data.path.chat.name=talk") == ["data.path (name)"]
    begin("data.path.chat.reward.timeout_s=5", "eval.path.maths.reward=f1")
    append(recipe.parent / "rewards.py", "# edited\n")
    assert refused() == ["data.path (chat, reward.function)"]


@pytest.mark.parametrize("has_recipe", [False, True])
def test_a_renamed_project_is_no_change(begin, recipe, has_recipe, miles_log):
    before = sets_of(begin())
    renamed = recipe.parent.rename(recipe.parent.with_name("renamed"))
    plan = start(renamed / "run", renamed / recipe.name if has_recipe else None)
    assert sets_of(plan) == before and "Changed" not in miles_log.text
    assert list(plan.grader.plugins.values()) == [f"{renamed}/rewards.py:stars"]


def test_more_data_keeps_each_held_out_set_and_a_new_source_gets_one(begin, recipe):
    before = sets_of(begin())
    append(recipe.parent / "chat.csv", "".join(f"t{a} t{a}\n" for a in range(4, 14)))
    known = texts(begin("run.allow_changes=true").prompts.training)
    (recipe.parent / "new.jsonl").write_text(json_lines({"prompt": text} for text in [*known, "t4", "t5", "t6"]))
    recipe.write_text(recipe.read_text().replace("eval:", "  - {path: new.jsonl, reward: 'rewards.py:hundred'}\neval:"))
    after = sets_of(begin("run.allow_changes=true"))
    assert sets_of(begin()) == after
    assert len(new := set(after.pop("new"))) == 2 and not new & set(known) and after == before


def test_a_sources_secret_is_not_saved_and_may_be_rotated(begin, recipe, monkeypatch, miles_log):
    monkeypatch.setenv("OWN", "first-secret")
    reward = "{function: remote, url: 'http://localhost:1', token: '${oc.env:OWN}'}"
    begin(f"data.path.chat.reward={reward}", f"eval.path.maths.reward={reward}")
    saved = b"".join(path.read_bytes() for path in (recipe.parent / "run").rglob("*") if path.is_file())
    assert b"first-secret" not in saved and "first-secret" not in str(run_config())
    monkeypatch.setenv("OWN", "second-secret")
    plan = start(recipe.parent / "run", None)
    assert plan.config.data.path[1]["reward"]["token"] == "second-secret" and "Changed" not in miles_log.text
