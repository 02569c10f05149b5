"""`gym:TASK` in data.path and eval.path."""

import asyncio
import json
from importlib import metadata

import psutil
import pytest

from miles.cli import main
from miles.config.entries import read_entries
from miles.config.inputs import DataConfig, RewardConfig
from miles.config.load import load_config
from miles.data.records import Fields
from miles.environments.gym.audit import REFUSED, TASKS
from miles.environments.gym.source import INSTRUCTION, GymSource
from miles.errors import ConfigError, Problems
from miles.plan.graders import make_graders
from miles.plan.sources import entries_by_set
from miles.rewards import Grader
from miles.rewards.by_source import for_set, for_source
from miles.sample import Sample, Status

SMALL = {"max_terms": 2, "max_digits": 1}  # chain_sum then has 200 questions.


@pytest.fixture(scope="module")
def read():
    with GymSource(60) as source:

        def read(name, key="data.path", data=None, supervised=False, **options):
            [entry] = read_entries(key, {"path": f"gym:{name}", "options": options})
            fields = Fields(DataConfig(**data or {}), supervised)
            return [fields.example(record)[:3] for _, record in source.stream(key, entry).read(fields)]

        yield read


def config_of(overrides):
    config = load_config({}, overrides.split(), problems := Problems())
    problems.raise_any()
    return config


def test_no_question_is_on_both_sides_or_twice_on_one_whatever_the_seeds(read, miles_log):
    training = [prompt for prompt, *_ in read("chain_sum", **SMALL)]
    held_out = [prompt for prompt, *_ in read("chain_sum", "eval.path", seed=1, **SMALL)]
    assert len(training) + len(held_out) == len({*training, *held_out}) == 200
    assert f"has only {len(held_out)} distinct questions" in miles_log.text


def test_a_larger_size_keeps_the_items_and_another_seed_shares_none(read):
    first = read("lcm", size=5, max_value=10**6)
    assert read("lcm", size=9, max_value=10**6)[:5] == first
    assert not {each[0] for each in first} & {each[0] for each in read("lcm", size=5, seed=1, max_value=10**6)}


def test_records_follow_the_runs_fields_and_keep_the_answer_out_of_the_metadata(read):
    [(prompt, label, fields)] = read("gcd", size=1)
    assert prompt.endswith(INSTRUCTION) and list(fields) == ["gym_task", "gym_item"]
    assert read("gcd", size=1, data={"prompt_key": "a.b", "label_key": "c.d"})[0][:2] == (prompt, label)
    assert read("gcd", size=1, data={"prompt_template": f"{{question}}\n\n{INSTRUCTION}"})[0][0] == prompt
    assert read("gcd", size=1, supervised=True)[0][1] == f"<answer>{label}</answer>"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("chainsum", {}, "Did you mean chain_sum"),
        ("codeio", {}, "codeio is refused"),
        ("composite", {}, "composite is refused"),
        ("gcd", {"size": 0}, "size=0 must be a whole number from 1 to 100,000"),
        ("gcd", {"seed": "a"}, "seed='a' must be a whole number"),
        ("chain_sum", {"terms": 2}, "there is no option terms. It takes: min_terms=2, max_terms=6"),
        ("chain_sum", {"max_terms": "few"}, "max_terms='few' must be a number"),
        ("chain_sum", {"max_terms": 1}, "max_terms must be >= min_terms. Change its options"),
        ("chain_sum", {"max_terms": 2.5}, "has no items: the task raised"),
    ],
)
def test_a_mistake_is_named(read, name, options, message):
    with pytest.raises(ConfigError, match=f"data.path=gym:{name}.*{message}"):
        read(name, **options)


@pytest.mark.parametrize(("installed", "message"), [(None, "is missing"), ("0.1.26", "0.1.26 is installed")])
def test_a_missing_package_or_another_version_gives_the_install_command(read, monkeypatch, installed, message):
    def version(name):
        if not installed:
            raise metadata.PackageNotFoundError(name)
        return installed

    monkeypatch.setattr(metadata, "version", version)
    with pytest.raises(ConfigError, match=f"{message}.* -m pip install reasoning-gym==0.1.25"):
        read("gcd")


def test_an_item_that_takes_too_long_is_an_error_and_leaves_no_process():
    before = set(psutil.Process().children(recursive=True))
    [entry] = read_entries("data.path", {"path": "gym:n_queens", "options": {"n": 12}})
    with GymSource(0.2) as source, pytest.raises(ConfigError, match=r"raise reward\.timeout_s"):
        list(source.stream("data.path", entry).read(Fields(DataConfig(), False)))
    assert set(psutil.Process().children(recursive=True)) <= before


def test_an_evaluation_takes_the_options_of_its_task_but_for_the_size():
    config = config_of("data.path=gym:gcd data.path.options={size:9,max_value:50} eval.path=[gym:gcd,gym:lcm]")
    found = entries_by_set(config, True, Problems())["eval"]
    assert [(each.name, each.task_options) for each in found] == [("gcd", {"max_value": 50}), ("lcm", {})]


@pytest.mark.parametrize(
    ("overrides", "training", "evaluation"),
    [
        ("data.path=gym:gcd", "gym", "gym"),
        ("data.path=gym:gcd reward.function=gym_accuracy", "gym_accuracy", "gym_accuracy"),
        ("data.path={path:gym:gcd,reward:f1} reward.function=math", "f1", "f1"),
        ("data.path=[gym:gcd,sums.jsonl] reward.function=math", "gym", "gym"),
        ("data.path=sums.jsonl reward.function=math", "math", "gym"),
    ],
)
def test_the_runs_reward_replaces_the_scorer_only_where_all_data_is_from_the_gym(overrides, training, evaluation):
    grader = make_graders(config_of(f"{overrides} eval.path=gym:gcd"), True)
    own = [for_source(for_set(grader, name), "gcd") for name in (None, "eval")]
    assert [each._terms[0].name for each in own] == [training, evaluation]


def test_the_gym_reward_refuses_other_records():
    assert "only the items of a gym: task" in Grader(RewardConfig(function="gym")).check_record("4", {})


def test_a_mixture_is_planned_and_its_workers_draw_the_same_items(task, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "7")  # The items of ransom_note depend on it.
    sources = [
        {"path": "gym:ransom_note", "weight": 2, "options": {"size": 20}},
        {"path": "gym:graph_color", "name": "colours", "options": {"size": 10}},
        {"path": str(task["data.path"]), "name": "keys", "reward": "exact"},
    ]
    recipe = {"data": {"path": sources}, "eval": {"path": "gym:ransom_note"}, "rollout": {"max_new_tokens": 2}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe | {"optim": {"lr": 1e-3}}))
    status = main(["plan", str(tmp_path / "recipe.yaml"), f"model.path={task['model.path']}", "run.device=cpu"])
    output = "".join(capsys.readouterr())
    assert status == 0 and "ransom_note: 20 prompts; 50%" in output and "also in the training" not in output, output
    assert output.count("-> 1.0 {'score': 1.0, 'accuracy': 1.0}") == 2, output


@pytest.mark.slow
def test_every_task_scores_its_own_answers_1_in_a_worker_and_runs_none_or_is_refused_by_name(read, tmp_path):
    wrong = ["I do not know.", "nan", f"open({str(tmp_path / 'ran')!r}, 'w')"]
    examples = {name: read(name, size=3) for name in sorted(TASKS)}
    unlabelled = {name for name, own in examples.items() if all(label is None for _, label, _ in own)}
    assert unlabelled == {"boxnet", "rush_hour"}
    # Backwards, in case a task's items depend on the order in which they are drawn.
    cases = [
        (name, answer == label, Sample(prompt, label, fields, response=f"<answer>{answer}</answer>"))
        for name, own in examples.items()
        for prompt, label, fields in reversed(own)
        for answer in filter(None, [label, *wrong])
    ]

    async def score():
        async with Grader(RewardConfig(function="gym_accuracy", workers=1)) as grader:
            for *_, sample in cases:
                sample.status = Status.COMPLETED
                await grader.score([sample])

    asyncio.run(score())
    assert [(name, s.response, s.error) for name, is_right, s in cases if s.error or s.reward != is_right] == []
    assert not (tmp_path / "ran").exists()
    for name in REFUSED:
        with pytest.raises(ConfigError, match=f"{name} is refused"):
            read(name)
