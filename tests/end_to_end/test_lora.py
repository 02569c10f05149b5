"""LoRA through the real loop: the update is PEFT's, and the engines serve and prove it, alone or merged."""

import json
import shutil

import pytest
import torch

from miles.cli import main
from tests.support.adapters import load_base, write_adapter
from tests.support.lora_runs import assert_equals_peft, settings_for
from tests.support.models import save_tensors, saved_tensors, write_model
from tests.support.runs import Run, miles, train
from tests.support.tasks import PLUGINS


def case(family, layout, only=None, slow=True):
    settings = dict(word.split("=") for word in layout.split())
    return pytest.param(family, settings, only, id=f"{family} {layout}", marks=[pytest.mark.slow] * slow)


@pytest.mark.parametrize(
    ("family", "layout", "only"),
    [
        case("qwen3_5", "engine.tp=2 trainer.tp=2 placement.mode=split"),
        case("llama", "engine.tp=4 placement.rollout_devices=4 weights.transport=disk", ("k_proj", "up_proj")),
        case("gemma3", "trainer.pp=2 rollout.mode=async placement.mode=split"),
        case("olmo3", "cluster.backend=in_process"),
        case("gpt_oss", "cluster.backend=in_process", ("q_proj", "o_proj")),
        case("qwen3_next", "cluster.backend=in_process", ("qkvz", "_ba", "shared_expert.up_proj")),
        case("qwen3_moe", "trainer.ep=2 algorithm.replay_routing=true"),
        case("glm4_moe_lite", "cluster.backend=in_process placement.offload=always"),
    ],
)
def test_steps_equal_peft_and_the_engines_serve_them(task, tmp_path, family, layout, only):
    adapter = write_adapter(model := write_model(tmp_path / "model", family), tmp_path / "adapter", only)
    assert_equals_peft(train(tmp_path / "run", settings_for(task, model, adapter) | layout), model, adapter)


def test_a_run_outlives_its_engine_resumes_and_is_merged_only_into_its_own_base(task, tmp_path, capsys):
    adapter = write_adapter(model := write_model(tmp_path / "model", "qwen3"), tmp_path / "adapter", use_rslora=True)
    settings = settings_for(task, model, adapter)
    gate = {"GATE_STEP": "2", "GATE_FILE": str(tmp_path / "go")}
    with Run(tmp_path / "run", settings | {"rollout.hooks": f"{PLUGINS}:Gate"}, gate) as run:
        run.until_step(1)
        run.scheduler(0).kill()
        (tmp_path / "go").touch()
        run.finish()
    trained = assert_equals_peft(run, model, adapter)
    assert run.steps[-1]["engine/restarts"] == 1 and not (run.folder / "hf").exists()
    assert run.output.splitlines()[-1].endswith(f"Adapter: {run.folder / 'adapter'}")
    assert main(["plan", f"run.dir={run.folder}"]) == 0 and "get the adapter alone" in capsys.readouterr().out

    assert main(["export", str(run.folder), str(tmp_path / "merged")]) == 0
    torch.testing.assert_close(load_base(tmp_path / "merged").state_dict(), trained.merge_and_unload().state_dict())
    assert (
        main(
            [
                "plan",
                str(run.folder / "config.yaml"),
                "lora.path=null",
                "lora.alpha=1",
                f"run.dir={tmp_path / 'fork'}",
                f"run.fork_from={run.folder}",
            ]
        )
        == 2
    )
    assert "lora.alpha=6.0" in capsys.readouterr().err

    save_tensors(model, {name: each + (name == "model.norm.weight") for name, each in saved_tensors(model).items()})
    copied = shutil.copytree(run.folder / "checkpoints" / "step_3", tmp_path / "copied")
    assert main(["export", str(copied), str(tmp_path / "other"), f"--base={model}"]) == 2
    assert "not those that the adapter" in capsys.readouterr().err
    assert main(["plan", f"run.dir={run.folder}", "run.steps=4"]) == 2
    assert "model.path (weights)" in capsys.readouterr().err


@pytest.mark.slow
def test_an_adapter_and_its_run_are_scored_as_the_run_scored_them(task, tmp_path):
    adapter = write_adapter(model := write_model(tmp_path / "model"), tmp_path / "adapter", lora_alpha=60)
    settings = settings_for(task, model, adapter) | {"cluster.backend": "in_process", "eval.path": task["data.path"]}
    run = train(tmp_path / "run", settings)
    first, last = (run.metrics[index]["eval/eval/reward"] for index in (0, -1))
    start = run.folder / "config.yaml"
    for words, expected in [([run.folder, "cluster.backend=in_process"], last), ([start], first)]:
        result = miles("eval", *words, cwd=tmp_path)
        assert json.loads(result.stdout.splitlines()[-1])["eval/eval/reward"] == pytest.approx(expected), result.stderr


@pytest.mark.slow
def test_an_engine_that_reads_another_base_is_caught(task, tmp_path):
    adapter = write_adapter(model := write_model(tmp_path / "model"), tmp_path / "adapter")
    gate = {"GATE_STEP": "2", "GATE_FILE": str(tmp_path / "go")}
    with Run(tmp_path / "run", settings_for(task, model, adapter) | {"rollout.hooks": f"{PLUGINS}:Gate"}, gate) as run:
        run.until_step(1)
        save_tensors(model, {name: x + (name == "model.norm.weight") for name, x in saved_tensors(model).items()})
        run.scheduler(0).kill()
        (tmp_path / "go").touch()
        assert "it differs in model.norm.weight" in run.finish(1).output
