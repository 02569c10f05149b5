"""Runs that are given functions and rows from Python, and going back to one of their steps."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

import miles
from tests.support import runs
from tests.support.models import write_model
from tests.support.runs import Run, contents_of, read_lines, weights_of
from tests.support.tasks import PLUGINS

SCRIPT = """
import asyncio, json, sys
import datasets, torch
import miles

settings = json.loads(sys.argv[1])
SCALE, ended = torch.tensor(2.0), []

async def episode(sample, context):
    await context.generate(sample)
    ended.append(sample.row)
    return sample

def loss(tokens):
    return -SCALE * tokens.advantages * tokens.logprobs

rows = datasets.Dataset.from_list([json.loads(line) for line in open(settings["data.path"])])
own = {"data.path": rows, "eval.path": rows.select(range(4)), "rollout.generate": episode, "algorithm.loss": loss}

async def cell():  # A notebook runs its cells inside a loop.
    miles.train(settings | own | {"reward.function": lambda sample: sum(sample.response_ids) % 5 / 5})

asyncio.run(cell())
print("episodes:", len(ended))
"""


def assert_same_weights(first, second):
    assert weights_of(first)
    torch.testing.assert_close(weights_of(first), weights_of(second), rtol=0, atol=0)


def steps_in(folder):
    return sorted(int(path.name.removeprefix("step_")) for path in folder.iterdir())


def modulo(number):
    return lambda sample: sum((i + 1) * token for i, token in enumerate(sample.response_ids)) % number / number


@pytest.fixture(scope="module")
def settings(task, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield task | {
            "model.path": write_model(tmp_path_factory.mktemp("model")),
            "rollout.prompts_per_step": 6,  # An epoch of 32 ends inside step 6.
            "rollout.samples_per_prompt": 4,
            "rollout.max_new_tokens": 4,
            "algorithm.kl_loss_coef": 0.1,
            "optim.schedule": "cosine",
            "run.steps": 7,
            "checkpoint.every": 1,
            "checkpoint.keep": 1,
            "checkpoint.keep_every": 2,
            "checkpoint.export_every": 3,
            "cluster.backend": "in_process",
        }


@pytest.fixture(scope="module")
def parent(settings, tmp_path_factory):
    own = {"reward.function": modulo(7), "data.path": read_lines(settings["data.path"])}
    return miles.train(settings | own | {"run.dir": tmp_path_factory.mktemp("back") / "first"})


def test_every_nth_step_is_kept_or_exported(parent, tmp_path):
    assert steps_in(parent / "checkpoints") == [2, 4, 6, 7] and steps_in(parent / "exports") == [3, 6]
    miles.export(parent / "checkpoints/step_6", tmp_path / "six")
    assert_same_weights(parent / "exports/step_6", tmp_path / "six")
    assert set(contents_of(parent / "exports/step_6")) == set(contents_of(parent / "hf"))


def test_going_back_with_no_change_gives_the_same_bits_and_loses_nothing(parent):
    before, old = contents_of(parent), Run.of(parent)
    new = Run.of(miles.train(overrides={"run.branch_from": parent / "checkpoints/step_2"}))
    assert contents_of(parent) == before and not (new.folder / "changes.jsonl").exists()
    for export in ("exports/step_3", "hf"):
        assert_same_weights(new.folder / export, parent / export)
    assert new.ledger == old.ledger and all(new.samples(step) == old.samples(step) for step in range(1, 8))
    for key in ("train/grad_norm", "train/kl", "train/lr"):
        assert [record[key] for record in new.steps] == [record[key] for record in old.steps]
    assert new.steps[2]["train/kl"] > 0 and "time/startup" in new.steps[2]


@pytest.mark.slow
def test_a_killed_branch_with_a_mended_reward_goes_on_from_where_it_was(parent, settings, tmp_path):
    before, old = contents_of(parent), Run.of(parent)
    command = {
        "run.branch_from": parent / "checkpoints/step_2",
        "reward.function": f"{PLUGINS}:reward",
        "rollout.hooks": f"{PLUGINS}:Gate",
        "eval.path": settings["data.path"],
    }
    with Run(tmp_path / "mended", command, {"GATE_STEP": "3", "GATE_FILE": str(tmp_path / "never")}) as killed:
        killed.until_step(3)
    third = weights_of(killed.folder / "exports/step_3")
    shutil.rmtree(killed.folder / "exports")  # As if the kill had come between the checkpoint and its export.
    new = runs.train(killed.folder, command)
    assert f"Loading {new.folder}/checkpoints/step_3" in new.output and "Changed since" not in new.output
    torch.testing.assert_close(weights_of(new.folder / "exports/step_3"), third, rtol=0, atol=0)
    new.assert_each_prompt_once()
    assert new.ledger == old.ledger and contents_of(parent) == before
    tokens, rewards = (
        [[row[key] for row in run.samples(3)] for run in (old, new)] for key in ("response_ids", "reward")
    )
    assert tokens[0] == tokens[1] and rewards[0] != rewards[1]
    assert [each["step"] for each in read_lines(new.folder / "changes.jsonl")] == [2]
    assert "baseline/eval/reward" in new.steps[1]


@pytest.mark.slow
def test_a_fork_that_was_changed_later_goes_back_to_its_own_reference_and_settings(parent, settings, tmp_path):
    own = {"run.fork_from": shutil.copytree(parent / "checkpoints/step_7", tmp_path / "start"), "run.steps": 3}
    own |= {"reward.function": modulo(7), "optim.schedule": "constant", "eval.holdout": 4}
    fork = miles.train(settings | own | {"run.dir": tmp_path / "fork"})
    shutil.rmtree(tmp_path / "start")
    miles.train(fork, {"run.steps": 4, "optim.lr": 0.1, "reward.function": modulo(3), "run.allow_changes": True})
    folder = miles.train(fork, {"run.branch_from": fork / "checkpoints/step_2"})
    assert_same_weights(folder / "exports/step_3", fork / "exports/step_3")
    assert not (folder / "changes.jsonl").exists() and steps_in(folder / "checkpoints")[-1] == 4


@pytest.mark.slow
def test_a_scripts_functions_train_an_adapter_on_ray_and_resume_in_a_new_process(settings, tmp_path, monkeypatch):
    def run(text, steps, status=0):
        (tmp_path / "train.py").write_text(text)
        own = {"run.dir": folder, "run.steps": steps, "lora.rank": 4, "cluster.backend": "ray"}
        command = [sys.executable, tmp_path / "train.py", json.dumps(settings | own, default=str)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=runs.DEADLINE_S)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    folder = tmp_path / "run"
    run(SCRIPT, 2)
    output = run(f"# A comment.\n{SCRIPT}", 3)
    assert "Changed since" not in output and "episodes: 28" in output
    assert_same_weights(folder / "exports/step_3", folder / "adapter")
    assert (folder / "exports/step_3/adapter_config.json").exists()
    assert "algorithm.loss: its contents have changed" in run(SCRIPT.replace("2.0", "3.0"), 4, status=1)
    monkeypatch.chdir(tmp_path)
    scores = miles.evaluate(folder)
    assert scores["eval/eval/reward"] == Run.of(folder).steps[-1]["eval/eval/reward"]
    config = {"model.path": settings["model.path"], "eval": {"path": [{"prompt": "t4"}]}, "run.device": "cpu"}
    assert miles.evaluate(config, {"reward.function": lambda sample: 0.25})["eval/eval/reward"] == 0.25
