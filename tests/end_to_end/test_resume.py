"""Stopping, killing and resuming a sync run changes nothing."""

import shutil
import signal

import pytest
import torch

import miles
from miles.cli import main
from tests.support.models import write_model
from tests.support.runs import Run, shared_files, weights_of, words
from tests.support.tasks import PLUGINS
from tests.support.watching import assert_timeline_agrees, tensorboard_curve, wandb_history

LR, STEPS = 1e-3, 7
PLAIN = {"eps": 1e-6, "weight_decay": 0.1, "temperature": 0.7}


@pytest.fixture(scope="module")
def settings(task, tmp_path_factory):
    return task | {
        "model.path": write_model(tmp_path_factory.mktemp("model")),
        "reward.function": f"{PLUGINS}:varied",
        "rollout.prompts_per_step": 6,  # An epoch of 32 ends inside step 6.
        "rollout.samples_per_prompt": 4,
        "rollout.max_new_tokens": 6,
        "rollout.temperature": 0.7,
        "rollout.top_p": 0.95,
        "rollout.top_k": 40,
        "optim.lr": LR,
        "optim.eps": 1e-6,
        "optim.weight_decay": 0.1,
        "run.steps": STEPS,
        "eval.path": task["data.path"],
        "eval.every": 2,
    }


@pytest.fixture(scope="module")
def runs(settings, tmp_path_factory):
    """An unbroken run, and one that is stopped, resumed, killed and resumed. The first two start at the same time."""
    folder, before = tmp_path_factory.mktemp("resume"), shared_files()
    gated = {"placement.offload": "always", "checkpoint.every": 4, "rollout.hooks": f"{PLUGINS}:Gate"}
    gated |= {"tracking.tensorboard": True, "tracking.wandb_project": "test", "tracking.wandb_offline": True}
    gate = {"GATE_STEP": "2", "GATE_FILE": str(folder / "go")}
    with Run(folder / "whole", settings) as whole, Run(folder / "broken", settings | gated, gate) as stopped:
        stopped.until_step(2)
        stopped.scratch_modes = {path.stat().st_mode & 0o777 for path in shared_files() - before if path.is_dir()}
        stopped.signal_everything(signal.SIGTERM)
        (folder / "go").touch()
        stopped.finish(75)
        stopped.checkpoints = sorted(path.name for path in (stopped.folder / "checkpoints").iterdir())
        whole.finish()
    stopped.assert_nothing_left(before)
    with Run(folder / "broken", {}, {"GATE_STEP": "6", "GATE_FILE": str(folder / "never")}) as killed:
        killed.until_step(6)
        killed.descendants()
        killed.process.kill()
        killed.assert_nothing_left(before)
    miles.train(None, [f"run.dir={folder / 'broken'}", "cluster.backend=in_process", "rollout.hooks=[]"])
    return whole, stopped


def test_several_steps_equal_plain_transformers_with_adamw(runs, settings):
    runs[0].assert_equals_plain_training(settings["model.path"], LR, **PLAIN)


def test_a_signal_to_every_process_saves_the_last_step_and_prints_the_command_that_resumes(runs):
    _, stopped = runs
    assert stopped.checkpoints == ["step_2"]
    assert f"Resume from step 2 with: miles train run.dir={stopped.folder}" in stopped.output


def test_no_scratch_folder_is_open_to_other_users(runs):
    assert runs[1].scratch_modes == {0o700}


def test_a_resumed_run_has_the_same_samples_and_bits(runs):
    whole, broken = runs
    for step in range(1, STEPS + 1):
        assert broken.samples(step) == whole.samples(step)
    torch.testing.assert_close(weights_of(broken.folder / "hf"), weights_of(whole.folder / "hf"), rtol=0, atol=0)


def test_a_resumed_run_holds_each_step_evaluation_and_prompt_once(runs):
    whole, broken = runs
    broken.assert_each_prompt_once()
    assert broken.ledger == whole.ledger
    for key in ("step", "train/grad_norm", "eval/eval/reward"):
        assert [record.get(key) for record in broken.metrics] == [record.get(key) for record in whole.metrics]
    assert sorted(entry["row"] for entry in whole.ledger if entry["epoch"] == 0) == list(range(32))


def test_a_resumed_run_has_each_step_in_its_timeline_its_sinks_and_its_report(runs):
    _, broken = runs
    assert_timeline_agrees(broken)
    for key in ("reward/mean", "eval/eval/reward"):
        expected = [(record["step"], record[key]) for record in broken.metrics if key in record]
        assert tensorboard_curve(broken.folder, key) == expected
        assert {row["step"]: row[key] for row in wandb_history(broken.folder) if key in row} == dict(expected)
    assert f'"name":"broken","step":{STEPS}' in (broken.folder / "report.html").read_text()


def test_a_finished_run_exits_without_workers(runs, capsys, monkeypatch):
    monkeypatch.setattr("miles.launch.train.holding_devices", None)
    assert main(["train", f"run.dir={runs[0].folder}"]) == 0
    assert "has finished" in capsys.readouterr().out


def test_a_change_is_refused_with_the_difference(runs, settings, capsys, tmp_path):
    data = tmp_path / "prompts.jsonl"
    data.write_text(settings["data.path"].read_text().replace("t8 ", "t9 "))
    assert main(["train", f"run.dir={runs[0].folder}", "optim.lr=0.5", f"data.path={data}", "run.steps=9"]) == 2
    error = capsys.readouterr().err
    assert "optim.lr: 0.001 -> 0.5" in error and "data.path: its contents have changed" in error
    assert "run.steps" not in error and "run.allow_changes=true" in error


def test_export_gives_the_checkpoints_weights_and_overwrites_nothing(runs, tmp_path):
    whole, broken = runs
    assert main(["export", str(broken.folder), str(tmp_path / "out")]) == 0
    torch.testing.assert_close(weights_of(tmp_path / "out"), weights_of(whole.folder / "hf"), rtol=0, atol=0)
    assert main(["export", str(broken.folder), str(tmp_path / "out")]) == 2


@pytest.mark.slow
def test_a_fork_starts_a_new_run_from_a_checkpoints_weights(runs, settings, tmp_path):
    whole, _ = runs
    changes = {
        "run.fork_from": whole.folder / "checkpoints" / f"step_{STEPS}",
        "run.steps": 2,
        "cluster.backend": "in_process",
    }
    fork = Run.of(
        miles.train(None, words(settings | changes | {"run.dir": tmp_path / "fork", "checkpoint.background": True}))
    )
    assert fork.metrics[0]["eval/eval/reward"] == whole.metrics[-1]["eval/eval/reward"]
    fork.assert_equals_plain_training(whole.folder / "hf", LR, **PLAIN)


def test_a_run_whose_checkpoints_were_deleted_is_not_trained_over(runs, tmp_path, capsys):
    copy = shutil.copytree(runs[0].folder, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    assert main(["train", str(copy)]) == 0
    assert main(["train", str(copy), "run.steps=9"]) == 2
    assert "that checkpoint is gone" in capsys.readouterr().err
    assert Run.of(copy).metrics == runs[0].metrics


def test_a_fork_into_an_existing_run_is_refused(runs, capsys):
    folder = runs[0].folder
    assert main(["train", f"run.dir={folder}", f"run.fork_from={folder}/checkpoints/step_{STEPS}", "run.steps=9"]) == 2
    assert "Name a new run.dir" in capsys.readouterr().err
