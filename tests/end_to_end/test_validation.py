"""SFT's validation loss is that of transformers, and the training does not notice it."""

import json
import os

import pytest
import torch
import yaml

from miles.files import json_lines
from tests.support.adapters import load_adapter, write_adapter
from tests.support.models import write_model
from tests.support.reference import load_model
from tests.support.runs import Run, miles, read_lines, train, weights_of, words

IN_PROCESS = "cluster.backend=in_process"
# Each is a user's turn and a reply, or two of each. The replies differ, so that the validation loss soon rises again.
TRAINED = [[[n, 5], [6, 6]] for n in range(8, 16)]
VALIDATED = [[[n % 12 + 4, n // 12 + 4], [9] * (1 + n % 3), *[[7], [10]] * (n % 2)] for n in range(71)]


def write_chats(path, chats):
    def messages(chat):
        texts = (" ".join(f"t{each}" for each in turn) for turn in chat)
        return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]

    path.write_text(json_lines({"prompt": messages(chat)} for chat in chats))
    return path


@torch.no_grad()
def loss_of(model, chats):
    """The template ends each turn with id 3, and begins with id 1."""
    total = count = 0
    for chat in chats:
        ids = [1, *(each for turn in chat for each in [*turn, 3])]
        labels = [-100, *(each if place % 2 else -100 for place, turn in enumerate(chat) for each in [*turn, 3])]
        scored = sum(label >= 0 for label in labels)
        total += scored * model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
        count += scored
    return pytest.approx(total / count, rel=1e-5)


def sft(model, folder):
    return {
        "model.path": model,
        "algorithm.name": "sft",
        "data.path": write_chats(folder / "trained.jsonl", TRAINED),
        "eval.path": write_chats(folder / "validated.jsonl", VALIDATED),
        "eval.every": 1,
        "rollout.prompts_per_step": 4,
        "optim.lr": 3e-3,
        "checkpoint.keep": 1,
        "run.steps": 4,
        "run.device": "cpu",
    }


def scores_of(*arguments, cwd):
    cwd.mkdir()
    result = miles("eval", *arguments, cwd=cwd)
    assert result.returncode == 0, result.stderr
    [folder] = cwd.glob("runs/eval-*")
    scores = json.loads(result.stdout.splitlines()[-1])
    assert json.loads((folder / "scores.json").read_text()) == scores
    return scores, folder


def assert_same_training(run, other, result="hf"):
    assert [each["train/grad_norm"] for each in run.steps] == [each["train/grad_norm"] for each in other.steps]
    torch.testing.assert_close(weights_of(run.folder / result), weights_of(other.folder / result), rtol=0, atol=0)


@pytest.fixture(scope="module")
def settings(task, tmp_path_factory):
    secrets = {"run.plugin_args.api_key": "sk-typed-out", "reward.token": "sk-a-token"}
    return sft(task["model.path"], tmp_path_factory.mktemp("sft")) | {"cluster.backend": "in_process"} | secrets


@pytest.fixture(scope="module")
def run(settings):
    return train(settings["data.path"].with_name("run"), settings)


def test_the_loss_is_that_of_transformers_and_takes_no_engine(run, settings):
    assert run.metrics[0]["eval/eval/loss"] == loss_of(load_model(settings["model.path"]), VALIDATED)
    assert run.metrics[-1]["eval/eval/loss"] == loss_of(load_model(run.folder / "hf"), VALIDATED)
    assert run.metrics[-1]["eval/eval/samples"] == 71 and run.metrics[-1]["eval/eval/loss_stderr"] > 0
    assert "and 0 engines" in run.output and not list((run.folder / "logs").glob("engine*"))


@pytest.mark.slow
def test_the_training_is_the_same_to_the_bit(run, settings, tmp_path):
    assert_same_training(run, train(tmp_path / "run", settings | {"eval.path": "null"}))


def test_the_checkpoint_with_the_lowest_loss_is_kept_and_a_fall_is_called_better(run):
    losses = [record["eval/eval/loss"] for record in run.metrics]
    best = losses.index(min(losses[1:]))
    assert best < 4 and set(os.listdir(run.folder / "checkpoints")) == {f"step_{best}", "step_4"}
    assert f"Best evaluated checkpoint: {run.folder}/checkpoints/step_{best}" in run.output
    assert losses[4] < losses[0]
    assert f"Held-out loss (eval), step 0 to 4: {losses[0]:.3f} -> {losses[4]:.3f}, better by" in run.output


@pytest.mark.slow
def test_eval_gives_the_runs_loss_and_saves_what_it_scored_but_no_secret(run, settings, tmp_path):
    scores, folder = scores_of(run.folder, IN_PROCESS, "reward.token=sk-a-token", cwd=tmp_path / "first")
    assert scores["eval/eval/loss"] == pytest.approx(run.metrics[-1]["eval/eval/loss"])
    model, checkpoint = json.loads((folder / "model.json").read_text()), str(run.folder / "checkpoints/step_4")
    assert (model["path"], model["step"], model["trained_from"]["path"]) == (checkpoint, 4, str(settings["model.path"]))
    assert model["weights_digest"] == json.loads((run.folder / "run.json").read_text())["hf_digest"]
    assert yaml.safe_load((folder / "config.yaml").read_text())["model"]["path"] == checkpoint
    assert not [path for path in folder.rglob("*") if path.is_file() and b"sk-" in path.read_bytes()]


@pytest.mark.slow
def test_a_finished_run_starts_nothing_and_an_evaluations_config_repeats_it(run, tmp_path):
    assert "This run has finished" in train(run.folder, {}).output
    best = min(run.folder.glob("checkpoints/step_*"))
    scores, folder = scores_of(best, IN_PROCESS, cwd=tmp_path / "first")
    refused = miles("eval", folder / "config.yaml", cwd=tmp_path)
    assert refused.returncode == 2 and "MILES_HIDDEN_1" in refused.stderr, refused.stderr
    assert scores_of(folder / "config.yaml", "run.plugin_args.api_key=x", cwd=tmp_path / "again")[0] == scores


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", "trainer.pp=2 placement.offload=always"),
        ("qwen2", "trainer.tp=2 lora"),
        ("qwen3_moe", "trainer.ep=2 algorithm.minibatches=2"),
        ("llama", "trainer.cp=2"),
    ],
)
def test_a_layout_or_an_adapter_changes_neither_the_loss_nor_the_training(family, layout, tmp_path):
    model = write_model(tmp_path / "model", family)
    settings = sft(model, tmp_path) | {"run.steps": 2, "trainer.max_tokens_per_microbatch": 64}
    settings |= dict(word.split("=") for word in layout.split() if "=" in word)
    if is_lora := "lora" in layout:
        settings["lora.path"] = write_adapter(model, tmp_path / "adapter")
    run = train(tmp_path / "run", settings)
    ends = [settings["lora.path"], run.folder / "adapter"] if is_lora else [model, run.folder / "hf"]
    expected = [loss_of(load_adapter(model, each) if is_lora else load_model(each), VALIDATED) for each in ends]
    assert [run.metrics[step]["eval/eval/loss"] for step in (0, 2)] == expected
    if "cp" not in layout:
        assert_same_training(run, train(tmp_path / "plain", settings | {"eval.path": "null"}), ends[1].name)
    if is_lora:
        assert scores_of(run.folder, IN_PROCESS, cwd=tmp_path / "eval")[0]["eval/eval/loss"] == expected[1]


@pytest.mark.slow
def test_a_held_out_loss_gets_a_reward_beside_it_at_a_resume(task, tmp_path):
    settings = sft(task["model.path"], tmp_path) | {"cluster.backend": "in_process", "eval.holdout": 2}
    run = train(tmp_path / "run", settings | {"eval.path": "null", "run.steps": 2})
    held = [each["row"] for each in read_lines(run.folder / "scores/eval/step_2.jsonl")]
    graded = {"eval.path": task["data.path"], "reward.function": task["reward.function"], "rollout.max_new_tokens": 2}
    run = train(run.folder, settings | graded | {"run.allow_changes": True})
    assert len(held) == 2 and not {entry["row"] for entry in run.ledger} & set(held)
    assert run.metrics[-1]["eval/holdout/loss"] == loss_of(load_model(run.folder / "hf"), [TRAINED[i] for i in held])
    for line in "loss (eval), step 0 to 2:", "(eval), step 2 to 4 (after", "loss (holdout), step 2 to 4 (after":
        assert line in run.output
    assert "no standard error" not in run.output
    scores, _ = scores_of(run.folder, IN_PROCESS, cwd=tmp_path / "eval")
    assert scores == pytest.approx({key: value for key, value in run.metrics[-1].items() if key.startswith("eval/")})


@pytest.mark.slow
def test_a_signal_during_a_validation_saves_the_step_and_the_resume_validates_it(task, tmp_path):
    settings = sft(task["model.path"], tmp_path) | {"cluster.backend": "in_process", "run.steps": 2}
    settings |= {"eval.path": write_chats(tmp_path / "many.jsonl", VALIDATED * 40), "checkpoint.every": 2}
    with Run(tmp_path / "run", settings) as run:
        run.until_step(1)
        run.process.terminate()
        run.finish(75)
    assert "eval/eval/loss" not in run.metrics[1] and os.listdir(run.folder / "checkpoints") == ["step_1"]
    run = train(run.folder, settings)
    assert all("eval/eval/loss" in record for record in run.metrics) and "better by" in run.output


@pytest.mark.slow
def test_adapters_that_share_a_trainer_each_get_their_own_loss(task, tmp_path):
    settings = sft(task["model.path"], tmp_path) | {"lora.rank": 2, "optim.lr": "1e-3,1e-2", "run.steps": 2}
    result = miles("train", "--multirun", *words(settings), cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    runs = [Run.of(path.parent) for path in tmp_path.rglob("metrics.jsonl")]
    assert len(runs) == 2 and all("Joining the sweep" in (each.folder / "logs/driver.log").read_text() for each in runs)
    for run in runs:
        adapted = load_adapter(task["model.path"], run.folder / "adapter")
        assert run.metrics[-1]["eval/eval/loss"] == loss_of(adapted, VALIDATED)
