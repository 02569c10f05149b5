"""Bad input exits 2 before any worker starts, with its cause and its fix."""

import json
import shutil

import pytest

from miles.cli import main
from tests.support.runs import words
from tests.support.tasks import PLUGINS


@pytest.fixture
def refusal(task, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("miles.launch.train.holding_devices", None)

    def refuse(*overrides, command="train"):
        assert main([command, *words(task), *overrides]) == 2
        assert not (tmp_path / "runs").exists()
        return capsys.readouterr().err

    return refuse


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.path=missing.jsonl", "missing.jsonl"),
        ("data.prompt_key=question", "data.prompt_key"),
        ("model.path=./nowhere", "is not a folder"),
        ("reward.function=no_such_module:reward", "No module named 'no_such_module'"),
        (f"rollout.function={PLUGINS}:no_hooks", "async def rollout(context, step, *, hooks)"),
        (f"rollout.function={PLUGINS}:swallowed_hooks", "does not take `hooks`"),
        (f"rollout.generate={PLUGINS}:reward", "async def generate(sample, context)"),
        (f"rollout.hooks={PLUGINS}:reward", "subclass of miles.RolloutHooks"),
        ("rollout.temperature=0", "Use a value above 0"),
        ("rollout.mode=async rollout.target_lag=0", "rollout.mode=sync"),
        ("rollout.mode=async rollout.target_lag=9", "rollout.max_off_policy_steps=8"),
        ("rollout.max_new_tokens=600", "leaves no room for a prompt in a context of 512"),
        ("trainer.tp=3", "Use 1 or 2"),
        ("engine.tp=3", "Use one of [1, 2, 4]"),
        ("placement.trainer_devices=2 placement.rollout_devices=1", "Set only one"),
        ("engine.args.api_key=mine", "is set by miles"),
        ("eval.path.a.path=x eval.path.a.temprature=1", "has temprature"),
        ("run.fork_from=.", "neither a checkpoint nor a run"),
        ("cluster.address=head", "must be host:port"),
    ],
)
def test_a_mistake_is_named(refusal, overrides, message):
    assert message in refusal(*overrides.split())


def test_mistakes_of_every_kind_come_together(refusal):
    error = refusal("optim.lrr=1", "data.prompt_key=question", "reward.function=nope.py:f", "trainer.pp=5")
    assert all(key in error for key in ("optim.lrr", "data.prompt_key", "nope.py", "trainer.pp"))


def test_sglangs_own_parser_checks_engine_args(refusal):
    assert "unrecognized arguments: --no-such-option=1" in refusal("engine.args.no_such_option=1")


def test_an_unsupported_architecture_is_refused(refusal, task, tmp_path):
    model = shutil.copytree(task["model.path"], tmp_path / "gpt2")
    (model / "config.json").write_text(json.dumps({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}))
    assert "model_type gpt2" in (error := refusal(f"model.path={model}")) and "llama" in error


def test_a_model_that_cannot_fit_is_refused(refusal, monkeypatch):
    monkeypatch.setattr("miles.devices.host._free_host_bytes", lambda: 1 << 30)
    assert "does not fit in memory" in refusal(command="plan")


def test_an_unusable_gpu_names_the_cpu(refusal, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "run.device=cpu" in refusal("run.device=cuda")


def test_a_wrong_upstream_version_is_named(refusal, monkeypatch):
    monkeypatch.setattr("importlib.metadata.requires", lambda _: ["sglang==0.1.0"])
    assert "miles needs sglang==0.1.0, and the installed one is 0.5.23" in refusal()


def test_a_folder_that_holds_something_else_is_left_alone(refusal, tmp_path):
    (tmp_path / "thesis.tex").write_text("draft")
    assert "thesis.tex" in refusal(f"run.dir={tmp_path}")
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


def test_a_run_from_a_later_release_is_refused(refusal, tmp_path):
    (tmp_path / "run.json").write_text('{"format": 3}')
    assert "Upgrade miles" in refusal(f"run.dir={tmp_path}")


def test_plan_tries_the_reward(refusal):
    assert "ZeroDivisionError" in refusal(f"reward.function={PLUGINS}:raises", command="plan")


def test_plan_shows_devices_memory_a_prompt_and_the_reward(task, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["plan", *words(task), "placement.mode=overlap"]) == 0
    shown = capsys.readouterr().out
    assert (
        "cpu:0  trainer rank 0 + engine 0 (sleeps" in shown
        and "cpu:1  engine 1 (stays awake; weights by broadcast)" in shown
    )
    assert "<bos> t8 t4 <sep>" in shown and "offloaded at each switch: nothing" in shown and "'5' -> 0.0" in shown
    assert not list(tmp_path.iterdir())
