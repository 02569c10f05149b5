"""Prompts and episodes with images go through the real loop, and the engine sees what the trainer sees."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoProcessor

from miles import model_folder
from tests.support.models import saved_tensors
from tests.support.reference import load_model, row_logits
from tests.support.runs import Run, miles, train, weights_of
from tests.support.scripts import ROOT
from tests.support.tasks import PLUGINS
from tests.support.vision import LR, image_task, noise

EPISODES = PLUGINS.with_name("image_plugins.py")
TRAINED = {"model.vision": "trained"}
IN_TOKENS = {"rollout.generate": f"{EPISODES}:in_tokens"}
RESTART = {"rollout.hooks": f"{PLUGINS.with_name('restart.py')}:Hooks"}
TP2 = {"placement.mode": "split", "placement.rollout_devices": 2, "engine.tp": 2}
CHUNKED = {"engine.args.chunked_prefill_size": 8}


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
    settings = image_task(tmp_path, family) | layout
    run = train(tmp_path / "run", settings)
    run.assert_equals_plain_training(settings["model.path"], LR, TRAINED.items() <= layout.items(), eps=1e-6)
    assert len(list((run.folder / "images").iterdir())) == 4 + 3 * ("rollout.generate" in layout)
    assert all(len(json.dumps(row)) < 4000 for row in run.samples(1))


@pytest.mark.slow
def test_an_adapter_trains_asynchronously_on_turns_with_images_and_resumes(tmp_path):
    own = {"rollout.mode": "async", "placement.mode": "split", "lora.rank": 4, "optim.lr": 1e-2}
    settings = image_task(tmp_path, "qwen2_5_vl") | own | {"rollout.generate": f"{EPISODES}:look_again"}
    del settings["placement.offload"]
    train(tmp_path / "run", settings | {"run.steps": 2})
    run = train(tmp_path / "run", settings | {"run.steps": 4})
    assert [record["step"] for record in run.steps] == [1, 2, 3, 4]
    start = load_model(settings["model.path"])
    for row in (row for row in run.samples_with_files(1) if row["status"] != "failed"):
        logits = row_logits(start, row)[len(row["prompt_ids"]) - 1 : -1]
        expected = logits.log_softmax(-1).gather(1, torch.tensor(row["response_ids"])[:, None])[:, 0]
        torch.testing.assert_close(torch.tensor(row["logprobs"]), expected * torch.tensor(row["loss_mask"]))
    assert all(row["images"] for row in run.samples(4) if "messages" in row)
    assert all(tensor.any() for tensor in weights_of(run.folder / "hf").values())


@pytest.mark.slow
def test_a_resume_and_a_replay_keep_the_bits_and_an_export_has_the_trained_tower(tmp_path):
    settings = image_task(tmp_path, "qwen3_vl") | TRAINED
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
    settings = (
        image_task(tmp_path, "idefics3", {"label": "t11 t12"}) | TRAINED | {"algorithm.name": "sft", "run.steps": 1}
    )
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


@pytest.mark.slow
def test_the_example_learns_from_the_pixels_and_is_at_chance_with_shuffled_images(tmp_path):
    folder = shutil.copytree(ROOT / "examples" / "colours", tmp_path / "colours", ignore=shutil.ignore_patterns("made"))
    subprocess.run([sys.executable, folder / "make_inputs.py", folder / "made"], check=True)
    result = miles("train", folder / "recipe.yaml", "run.device=cpu", f"run.dir={tmp_path / 'run'}")
    assert result.returncode == 0, result.stdout + result.stderr
    print(result.stdout)
    first, *_, last = Run.of(tmp_path / "run").metrics
    assert first["eval/test/reward"] < 0.4 and last["eval/test/reward"] > 0.9
    assert 0.1 < last["eval/shuffled/reward"] < 0.4


@pytest.mark.slow
def test_smolvlm_reads_the_ids_and_the_pixels_that_its_own_processor_gives(tmp_path):
    """It downloads the model. Under this limit the wide image has two tiles, and a third for the whole."""
    noise(0, 700, 300).save(tmp_path / "wide.jpg")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "<image>What is this?", "images": "wide.jpg"}))
    settings = {"model.path": "HuggingFaceTB/SmolVLM-256M-Instruct", "data.path": tmp_path / "rows.jsonl"}
    settings |= {"rollout.prompts_per_step": 1, "rollout.samples_per_prompt": 4, "rollout.max_new_tokens": 6}
    run = train(tmp_path / "run", settings | {"reward.function": f"{PLUGINS}:varied", "run.steps": 1})
    folder, row = model_folder(settings["model.path"]), run.samples(1)[0]
    processor = AutoProcessor.from_pretrained(folder)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is this?"}]}]
    text, picture = processor.apply_chat_template(chat, add_generation_prompt=True), str(tmp_path / "wide.jpg")
    inputs = processor(text=text, images=[picture], size={"longest_edge": 1024}, return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == row["prompt_ids"] and inputs["pixel_values"].shape[1] == 3
    ids = torch.tensor([row["prompt_ids"] + row["response_ids"]])
    with torch.no_grad():
        logits = load_model(folder)(ids, pixel_values=inputs["pixel_values"]).logits[0, len(row["prompt_ids"]) - 1 : -1]
    expected = logits.log_softmax(-1).gather(1, torch.tensor(row["response_ids"])[:, None])[:, 0]
    gaps = (expected - torch.tensor(row["logprobs"])).abs().max(), run.steps[0]["train/on_policy_logprob_abs_diff"]
    print("Engine against transformers, and trainer against engine:", gaps)
    assert max(gaps) < 1e-3
