"""Prompts and episodes with images go through the real loop, and the engine sees what the trainer sees."""

import json
from pathlib import Path

import pytest
import torch

from tests.support.models import saved_tensors
from tests.support.reference import load_model, row_logits
from tests.support.runs import miles, train, weights_of
from tests.support.tasks import PLUGINS
from tests.support.vision import noise, write_seeing_model

LR = 1e-3
EPISODES = PLUGINS.with_name("image_plugins.py")
SETTINGS = {
    "reward.function": f"{PLUGINS}:varied",
    "rollout.prompts_per_step": 4,
    "rollout.samples_per_prompt": 3,
    "rollout.max_new_tokens": 4,
    "optim.lr": LR,
    "optim.eps": 1e-6,
    "weights.verify_every": 1,
    "placement.offload": "always",
    "placement.trainer_devices": 1,
    "cluster.backend": "in_process",
    "run.steps": 3,
    "run.device": "cpu",
}
TRAINED = {"model.vision": "trained"}
IN_TOKENS = {"rollout.generate": f"{EPISODES}:in_tokens"}
RESTART = {"rollout.hooks": f"{PLUGINS.with_name('restart.py')}:Hooks"}
TP2 = {"placement.mode": "split", "placement.rollout_devices": 2, "engine.tp": 2}
CHUNKED = {"engine.args.chunked_prefill_size": 8}


def inputs(folder, family, **columns):
    """Every step has the same four prompts, so an embedding that outlived its weights would show."""
    for number, size in enumerate([(24, 16), (24, 16), (9, 41), (60, 50)]):
        noise(number, *size).save(folder / f"{number}.png")
    rows = [
        {"prompt": "t5 <image> t6", "images": ["0.png"]},
        {"prompt": "t5 <image> t6", "images": ["1.png"]},
        {"prompt": "<image> t7 <image> t8", "images": ["2.png", "3.png"]},
        {"prompt": "t5 t6 t7"},
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row | columns) + "\n" for row in rows))
    return SETTINGS | {"model.path": write_seeing_model(folder / "model", family), "data.path": folder / "rows.jsonl"}


def case(family, name, layout, slow=True):
    return pytest.param(family, layout, id=f"{family}-{name}", marks=[pytest.mark.slow] if slow else [])


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        case("qwen3_vl", "trained-episodes-chunked", TRAINED | IN_TOKENS | CHUNKED, slow=False),
        case("qwen3_vl", "tp2", TP2),
        case("qwen3_5", "restart", RESTART),
        case("qwen3_5_moe", "replay-trained", TRAINED | {"algorithm.replay_routing": True}),
        case("qwen2_5_vl", "trained-disk", TRAINED | {"weights.transport": "disk"}),
        case("idefics3", "episodes", IN_TOKENS),
    ],
)
def test_steps_equal_plain_transformers_and_the_engine_serves_them(tmp_path, family, layout):
    settings = inputs(tmp_path, family) | layout
    run = train(tmp_path / "run", settings)
    run.assert_equals_plain_training(settings["model.path"], LR, TRAINED.items() <= layout.items(), eps=1e-6)
    assert len(list((run.folder / "images").iterdir())) == 4 + 3 * ("rollout.generate" in layout)
    assert all(len(json.dumps(row)) < 4000 for row in run.samples(1))


@pytest.mark.slow
def test_an_adapter_trains_asynchronously_on_turns_with_images_and_resumes(tmp_path):
    own = {"rollout.mode": "async", "placement.mode": "split", "lora.rank": 4, "optim.lr": 1e-2}
    settings = inputs(tmp_path, "qwen2_5_vl") | own | {"rollout.generate": f"{EPISODES}:look_again"}
    del settings["placement.offload"]
    train(tmp_path / "run", settings | {"run.steps": 2})
    run = train(tmp_path / "run", settings | {"run.steps": 4})
    assert [record["step"] for record in run.steps] == [1, 2, 3, 4]
    start = load_model(settings["model.path"])
    for row in (row for row in run.samples_with_files(1) if row["status"] != "failed"):
        logits = row_logits(start, row | {"loss_mask": row["loss_mask"]})[len(row["prompt_ids"]) - 1 : -1]
        expected = logits.log_softmax(-1).gather(1, torch.tensor(row["response_ids"])[:, None])[:, 0]
        torch.testing.assert_close(torch.tensor(row["logprobs"]), expected * torch.tensor(row["loss_mask"]))
    assert all(row["images"] for row in run.samples(4) if "messages" in row)
    assert all(tensor.any() for tensor in weights_of(run.folder / "hf").values())


@pytest.mark.slow
def test_a_resume_and_a_replay_keep_the_bits_and_an_export_has_the_trained_tower(tmp_path):
    settings = inputs(tmp_path, "qwen3_vl") | TRAINED
    whole = train(tmp_path / "whole", settings)
    train(tmp_path / "parts", settings | {"run.steps": 1})
    runs = [
        train(tmp_path / "parts", settings),
        train(tmp_path / "again", settings | {"run.replay_from": whole.folder}),
    ]
    assert miles("export", whole.folder, tmp_path / "exported").returncode == 0
    for folder in (*(run.folder / "hf" for run in runs), tmp_path / "exported"):
        torch.testing.assert_close(weights_of(folder), weights_of(whole.folder / "hf"), rtol=0, atol=0)
    assert Path(tmp_path, "exported", "preprocessor_config.json").exists()


@pytest.mark.slow
def test_supervised_training_learns_replies_to_images(tmp_path):
    settings = inputs(tmp_path, "idefics3", label="t11 t12") | TRAINED | {"algorithm.name": "sft", "run.steps": 1}
    kept = ("model.", "data.", "algorithm.", "optim.", "run.", "cluster.", "rollout.prompts")
    run = train(tmp_path / "run", {key: value for key, value in settings.items() if key.startswith(kept)})
    start, losses = load_model(settings["model.path"]), []
    for row in run.samples_with_files(1):
        logits = row_logits(start, row)[len(row["prompt_ids"]) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(
            logits, torch.tensor(row["response_ids"]), reduction="none"
        ).tolist()
    assert run.steps[0]["train/loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)
    name = "model.connector.modality_projection.proj.weight"
    assert not saved_tensors(run.folder / "hf")[name].equal(saved_tensors(settings["model.path"])[name])
