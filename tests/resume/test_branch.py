"""Going back: what the new folder holds, and what is refused. No worker starts."""

import json
import os
import shutil
import sys

import pytest

import miles
from miles.cli import main
from miles.errors import ConfigError
from miles.rundir.directory import RunDirectory
from tests.support.runs import contents_of, read_lines


@pytest.fixture(autouse=True)
def _no_workers(monkeypatch, project):
    async def nothing(*_):
        pass

    monkeypatch.setattr("miles.launch.train._run_and_explain", nothing)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(project)


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def back(*overrides, recipe=None, step=2):
    return miles.train(recipe, [f"run.branch_from=runs/first/checkpoints/step_{step}", *overrides])


def changes_of(folder):
    return [(each["step"], *each["differences"]) for each in read_lines(folder / "changes.jsonl")]


def take_a_step(folder):
    with (folder / "metrics.jsonl").open("a") as file:
        print(json.dumps({"step": 3}), file=file)


def test_a_branch_has_the_history_up_to_its_step_and_leaves_its_parent_alone(project):
    before = contents_of(parent := project / "runs/first")
    (project / "reward.py").write_text((project / "reward.py").read_text() + "MENDED = True\n")
    folder = back("optim.lr=0.5")
    assert folder == project / "runs/first-from-2" and contents_of(parent) == before
    for name in ("metrics.jsonl", "ledger.jsonl"):
        assert read_lines(folder / name) == [each for each in read_lines(parent / name) if each["step"] <= 2]
    own = contents_of(folder)
    shared = {name for name in own if name.startswith(("samples", "eval", "checkpoints", "hf"))}
    assert shared == {name for name in before if any(f"step_{step}" in name for step in range(3))}
    assert all(own[name] == before[name] for name in shared)
    assert changes_of(folder) == [(2, "optim.lr", "reward.function")]


@pytest.mark.parametrize("recipe", [None, slow("runs/first"), slow("recipe.yaml")])
def test_the_same_command_resumes_the_branch_even_without_its_parent(project, recipe):
    take_a_step(folder := back("optim.lr=0.5", recipe=recipe))
    metrics = read_lines(folder / "metrics.jsonl")
    shutil.rmtree(project / "runs/first/checkpoints")
    assert back("optim.lr=0.5", recipe=recipe) == folder == miles.train(folder)
    assert read_lines(folder / "metrics.jsonl") == metrics and changes_of(folder) == [(2, "optim.lr")]


def test_a_second_try_needs_a_folder_of_its_own_once_the_first_has_trained():
    back("optim.lr=0.4")
    take_a_step(back("optim.lr=0.5"))
    with pytest.raises(ConfigError, match=r"(?s)optim.lr: 0.5 -> 0.001.*name a new run.dir"):
        back()
    assert changes_of(back("run.dir=runs/again")) == []
    with pytest.raises(ConfigError, match="holds another"):
        back("run.dir=runs/again", step=4)


@pytest.mark.parametrize(
    "victim", [slow("resume.branch._share"), slow("resume.branch.commit_folder"), "resume.changes.save_rosters"]
)
def test_a_command_that_was_cut_short_is_completed_only_by_itself(project, monkeypatch, victim):
    def die(*_):
        raise MemoryError

    before = contents_of(project / "runs/first")
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(f"miles.{victim}", die)
        back("optim.lr=0.5")
    with pytest.raises(ConfigError, match="Repeat the command"):
        miles.train("runs/first-from-2")
    folder = back("optim.lr=0.5")
    assert RunDirectory(folder).checkpoint_steps() == [2] and changes_of(folder) == [(2, "optim.lr")]
    assert contents_of(project / "runs/first") == before and not list(folder.rglob(".partial-*"))


@pytest.mark.slow
def test_files_are_copied_where_they_cannot_be_linked(project, monkeypatch):
    def refuse(*_):
        raise OSError("Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)
    assert contents_of(back() / "checkpoints/step_2") == contents_of(project / "runs/first/checkpoints/step_2")


@pytest.mark.parametrize("source", ["runs/first/checkpoints/step_3", "runs/first/step_2", "runs/first"])
def test_a_step_without_a_checkpoint_is_refused_with_those_that_have_one(source, capsys):
    assert main(["train", f"run.branch_from={source}"]) == 2
    assert "The steps that have one: 2, 4." in capsys.readouterr().err


def test_a_mistake_or_a_plan_makes_no_folder(project):
    with pytest.raises(ConfigError, match=r"optim.typo"):
        back("optim.typo=1")
    with pytest.raises(ConfigError, match=r"model.dtype: float32 -> bfloat16"):
        back("model.dtype=bfloat16")
    source = "run.branch_from=runs/first/checkpoints/step_2"
    assert main(["plan", source, "optim.lr=0.5"]) == main(["submit", source, "--dry-run"]) == 0
    assert os.listdir(project / "runs") == ["first"]


def test_exports_whose_checkpoints_were_deleted_are_not_trained_over(project):
    (back() / "exports/step_3").mkdir(parents=True)
    with pytest.raises(ConfigError, match=r"that checkpoint is gone.*exports/step_3"):
        back()
