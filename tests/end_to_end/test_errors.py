"""Ordinary errors lose no training, through the real trainer and engine."""

import itertools
import json
import shutil

import pytest

from miles.cli import main
from tests.support import faults
from tests.support.damage import cut, zero
from tests.support.models import write_model
from tests.support.runs import Run, read_lines, train

FAULTS, SECRET = faults.__file__, "sk-never-to-be-seen"


def arm(folder, **steps):
    (folder / "faults").mkdir(exist_ok=True)
    for name, step in steps.items():
        (folder / "faults" / name).write_text(str(step))
    return {"FAULTS": str(folder / "faults"), "KEY": SECRET}


def saved(run):
    return sorted(path.name for path in (run.folder / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def settings(task, tmp_path_factory):
    """Its grader has an outage in step 1."""
    calls = itertools.count()
    with faults.Grader(lambda: 4 <= next(calls) < 30) as grader:
        yield task | {
            "model.path": write_model(tmp_path_factory.mktemp("model")),
            "reward.function": "remote",
            "reward.url": grader.url + "/${oc.env:KEY}",
            "run.plugin_args.judge": "${oc.env:KEY}",
            "rollout.generate": f"{FAULTS}:episode",
            "rollout.hooks": f"{FAULTS}:Hooks",
            "rollout.filter": f"{FAULTS}:keep",
            "rollout.prompts_per_step": 3,
            "rollout.samples_per_prompt": 4,
            "rollout.max_new_tokens": 6,
            "eval.function": f"{FAULTS}:best_at_step_3",
            "eval.holdout": 2,
            "eval.every": 3,
            "optim.lr": 1e-4,
            "optim.eps": 1e-6,
            "checkpoint.every": 1000,
            "checkpoint.keep": 1,
            "cluster.backend": "in_process",
            "run.steps": 7,
        }


@pytest.fixture(scope="module")
def runs(settings, tmp_path_factory):
    """A run whose hook raises once the batch of step 3 is taken, and its resume."""
    folder = tmp_path_factory.mktemp("errors")
    failed = train(folder / "run", settings, 1, env := arm(folder, episode=2, before_training=3))
    failed.checkpoints = saved(failed)
    return failed, train(folder / "run", {}, 0, env)


def test_an_outage_is_waited_out_and_an_episodes_error_is_counted(runs):
    assert "Waiting for reward.url" in runs[0].output
    assert [record["rollout/failed"] for record in runs[1].steps] == [0, 1, 0, 0, 0, 0, 0]


def test_a_failure_saves_the_last_completed_step_and_names_it(runs):
    failed, _ = runs
    assert failed.checkpoints == ["step_2"] and "RuntimeError: The fault before_training" in failed.output
    assert f"Resume from step 2 with: miles train run.dir={failed.folder}\n" in failed.output


def test_the_batch_that_was_not_trained_is_trained_by_the_resume(runs, settings):
    runs[1].assert_each_prompt_once()
    assert [entry["step"] for entry in runs[1].ledger] == [1 + number // 3 for number in range(21)]
    runs[1].assert_equals_plain_training(settings["model.path"], 1e-4, eps=1e-6)


def test_the_best_evaluated_step_is_kept_though_no_save_was_due(runs):
    assert saved(runs[1]) == ["step_3", "step_7"] and "Best evaluated checkpoint" in runs[1].output


def test_a_secret_is_in_no_file_and_no_output(runs):
    assert "${oc.env:KEY}" in runs[0].output and "${oc.env:KEY}" in json.dumps(runs[1].samples(2))
    files = [path for path in runs[0].folder.parent.rglob("*") if path.is_file()]
    assert [path for path in files if SECRET.encode() in path.read_bytes()] == []


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_every_kind_of_failure_saves(settings, tmp_path, mode):
    settings = settings | {"rollout.mode": mode, "run.steps": 9, "rollout.batch_timeout_s": 10}
    kinds = {"after_training": (1, 1), "exit": (3, 2), "extra_metrics": (4, 4), "evaluation": (6, 6)}
    kinds |= {"filter": (8, 7), "deadline": (9, 8)} if mode == "sync" else {}
    for name, (step, last) in kinds.items():
        run = train(tmp_path / "run", settings, 1, env := arm(tmp_path, **{name: step}))
        assert f"step_{last}" in saved(run), run.output
    run = train(tmp_path / "run", settings, 0, env)
    run.assert_each_prompt_once()
    run.assert_equals_plain_training(settings["model.path"], 1e-4, eps=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"placement.trainer_devices": 2}, {"pool.name": "errors"}], ids=["ranks", "pool"])
def test_a_trainer_that_raises_before_its_update_saves_the_step_before(task, tmp_path, layout):
    (tmp_path / "loss.py").write_text(
        "import os\n\ncalls = 0\n\n\ndef loss(tokens):\n    global calls\n    calls += 1\n"
        "    assert calls < 3 or 'MENDED' in os.environ\n    return -tokens.advantages * tokens.logprobs\n"
    )
    settings = {"algorithm.loss": f"{tmp_path / 'loss.py'}:loss", "run.steps": 4} | layout
    assert "Resume from step 2" in train(tmp_path / "run", task | settings, 1).output
    train(tmp_path / "run", {}, 0, {"MENDED": "1"}).assert_each_prompt_once()


def test_a_run_of_format_1_goes_back_past_damage_and_on_through_a_change(project, capsys):
    run = Run.of(project / "runs/first")
    before, checkpoints = run.metrics, run.folder / "checkpoints"
    cut(shutil.copytree(checkpoints / "step_4", checkpoints / "step_5") / "state.json")
    zero(checkpoints / "step_4/trainer/__0_0.distcp")
    changes = ["run.plugin_args.scale=20", "run.allow_changes=true"]
    assert main(["train", str(run.folder), "run.steps=6", "cluster.backend=in_process", *changes]) == 0
    output, warnings = capsys.readouterr()
    assert "step_4/trainer/__0_0.distcp cannot be read" in warnings and "Going back to step 2" in warnings
    assert {"damaged-step_4", "damaged-step_5", "step_6"} <= set(saved(run))
    assert [each["step"] for each in read_lines(run.folder / "changes.jsonl")] == [2]
    assert run.metrics[:2] == before[:2] and run.metrics[2]["eval/eval/reward"] == before[2]["eval/eval/reward"]
    assert run.metrics[2]["baseline/eval/reward"] == pytest.approx(10 * before[2]["eval/eval/reward"])
    assert (
        "step 0 to 2: 1.143 -> 1.071" in output and "step 2 to 6 (after a change: see changes.jsonl): 10.714" in output
    )
    assert len({entry["group"] for entry in run.ledger}) == len({entry["row"] for entry in run.ledger}) == 12
    assert all(record["train/on_policy_logprob_abs_diff"] < 1e-5 for record in run.steps[2:3])


@pytest.mark.slow
def test_a_run_of_format_1_resumes_unchanged(project):
    run = Run.of(project / "runs/first")
    assert main(["train", str(run.folder), "run.steps=7", "cluster.backend=in_process"]) == 0
    assert not (run.folder / "changes.jsonl").exists() and len({entry["row"] for entry in run.ledger}) == 14
    assert run.steps[4]["train/kl"] > 0


def test_a_finished_run_does_not_vouch_for_a_damaged_export(runs, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("KEY", SECRET)
    zero(shutil.copytree(runs[1].folder, tmp_path / "run") / "hf/model.safetensors")
    assert main(["train", str(tmp_path / "run")]) == 2
    assert "are not as they were written" in capsys.readouterr().err
