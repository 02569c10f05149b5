"""What `miles plan` says of a config that would mislead."""

import json
from dataclasses import replace

import pytest

from miles.cli import main
from miles.plan.assumed import ASSUMED
from tests.support.runs import words


def json_reward(sample):
    return json.loads(sample.response) == sample.label


@pytest.fixture
def plan(task, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def plan(overrides="", status=0, **files):
        for name, rows in files.items():
            (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        assert main(["plan", *words(task | {"reward.function": "exact"}), *overrides.split()]) == status
        return "".join(capsys.readouterr())

    return plan


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algorithm.name=gspo", "algorithm.name=gspo gives the same update as grpo"),
        ("algorithm.name=cispo algorithm.clip=0.5", "as grpo, and algorithm.clip has no effect"),
        ("algorithm.clip_high=0.28", "algorithm.clip_high has no effect"),
        ("algorithm.name=gspo algorithm.minibatches=2", None),
        ("algorithm.clip=0.1 algorithm.off_policy_correction=clip", None),
        ("eval.holdout=4 eval.samples_per_prompt=4 eval.temperature=0", "its 4 samples are alike"),
    ],
)
def test_settings_without_effect_are_named(plan, overrides, message):
    output = plan(overrides)
    assert message in output if message else "Warning" not in output


def test_evaluation_prompts_that_are_trained_on_are_counted(plan):
    chat = [{"role": "user", "content": "t8 t4 "}]
    test = [{"prompt": prompt, "label": "x"} for prompt in ("t9 t5", chat, "t4 t4")]
    assert '2 of the 3 prompts of the evaluation set "eval" are also in' in plan("eval.path=test.jsonl", test=test)


@pytest.mark.parametrize("label", [{"a": [True, None]}, ["x", "y"]], ids=str)
def test_an_object_label_is_tried_as_json(plan, label):
    output = plan(
        f"data.path=data.jsonl reward.function={__file__}:json_reward", data=[{"prompt": "t4", "label": label}]
    )
    assert f"{json.dumps(label)!r} -> 1.0" in output


@pytest.mark.parametrize(
    ("limit", "dropped", "key"), [("null", 2, "data"), (300, 1, "eval"), (0, 0, None)], ids=["same", "own", "none"]
)
def test_evaluation_prompts_may_have_a_limit_of_their_own(plan, limit, dropped, key):
    rows = [{"prompt": "t4 " * length, "label": "x"} for length in (5, 200, 400)]
    output = plan(
        f"data.path=a.jsonl eval.path=a.jsonl data.max_prompt_tokens=50 eval.max_prompt_tokens={limit}", a=rows
    )
    assert "1 training prompts, and 2 left out" in output
    warning = f"eval.path (eval): {dropped} prompts are too long, and are left out. See {key}.max_prompt_tokens"
    assert warning in output if dropped else "eval.path (eval)" not in output


def test_a_device_with_less_room_refuses_and_does_not_keep_other_prompts(plan, monkeypatch):
    data = [{"prompt": "t4 " * length, "label": "x"} for length in (5, 200, 600)]
    kept = "2 training prompts, and 1 left out"
    assert kept in plan("data.path=data.jsonl", data=data)
    monkeypatch.setitem(ASSUMED, "cpu", replace(ASSUMED["cpu"], longest_prompt=100))
    assert "1 prompts are over the 102 tokens" in plan("data.path=data.jsonl", status=2)
    assert kept in plan("data.path=data.jsonl data.max_prompt_tokens=300")
