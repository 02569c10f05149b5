"""Whole launch scripts, one for each family and feature: at their real shapes, and training a tiny model."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

import miles
from miles.cluster.placement import Node
from miles.devices.host import Host
from miles.launch.request import read_request
from miles.plan.plan import make_plan
from slime_bridge.flags.architecture import PATTERNS, flag_values
from slime_bridge.flags.flag import Verdict
from slime_bridge.flags.parse import parse
from tests.config.test_recipes import GIB
from tests.slime_bridge.published import PUBLISHED
from tests.slime_bridge.test_flags import valid, value
from tests.slime_bridge.test_training import run
from tests.slime_bridge.test_weights import write_conversion
from tests.support.models import saved_tensors, write_model, write_tokenizer
from tests.support.runs import Run
from tests.support.vision import noise, write_seeing_model

SCRIPTS = Path(__file__).with_name("scripts")
# By model: its script, and the nodes of 8 GPUs that it is planned on.
CASES = {
    "Qwen3-4B": ("evaluation", 1),
    "Qwen3.5-9B": ("lora", 1),
    "Qwen2.5-3B": ("distill", 1),
    "Qwen3-VL-4B": ("images", 1),
    "Qwen2.5-VL-3B": ("images", 1),
    "Llama-3.2-3B": ("dense", 1),
    "gemma-3-1b": ("dense", 1),
    "Qwen3-30B-A3B": ("moe", 1),
    "Qwen3.5-35B-A3B": ("moe", 2),
    "Qwen3-Next-80B-A3B": ("moe", 4),
    "GLM-4.5-Air": ("moe", 8),
    "GLM-4.7-Flash": ("moe", 1),
    "DeepSeek-V3": ("moe", None),
    "gpt-oss-20b": ("moe", 1),
    "Kimi-K2": ("sft", None),
    "Mistral-7B": ("sft", 1),
    "Mixtral-8x7B": ("sft", None),
    "SmolLM3-3B": ("sft", 1),
    "Olmo-3.1-32B": ("sft", None),
}
EXPECTED = {
    "dense": {"algorithm.name": "grpo", "rollout.max_new_tokens": 8192},
    "moe": {
        "checkpoint.keep": 1,
        "checkpoint.keep_every": 100,
        "checkpoint.background": True,
        "run.env": ["PYTORCH_CUDA_ALLOC_CONF"],
        "engine.args": {},
    },
    "lora": {"lora.rank": 32, "lora.alpha": 32, "lora.targets": None, "placement.offload": "never", "engine.args": {}},
    "distill": {"algorithm.name": "grpo", "algorithm.teacher_coef": 0.5},
    "images": {"data.image_key": "pictures", "model.vision": "trained"},
    "evaluation": {"data.max_prompt_tokens": 16383, "eval.max_prompt_tokens": 0, "rollout.generate": None},
    "sft": {"algorithm.name": "sft", "optim.decay_steps": 1000},
}
ONE_CPU = """
    --actor-num-nodes 1 --actor-num-gpus-per-node 1 --tensor-model-parallel-size 1 --expert-model-parallel-size 1
    --rollout-num-gpus-per-engine 1 --num-rollout 2 --rollout-batch-size 2 --rollout-max-response-len 4 --lr 1e-3
    --max-tokens-per-gpu 256 --set run.device=cpu cluster.backend=in_process
"""


def flags_of(script, model, base, nodes=1):
    env = os.environ | {"LAUNCH": r"printf %s\0", "MODEL": model, "BASE": str(base), "NODES": str(nodes)}
    return subprocess.check_output(["bash", SCRIPTS / f"{script}.sh"], env=env, text=True).split("\0")


def write_data(base, rows=4):
    """The label has half of a tiny model's words, so that rewards vary."""
    label = " ".join(f"t{number}" for number in range(4, 64, 2))
    noise(0).save(base / "0.png")
    for name, prompts in {"train": ["t5", "t6 t7", "t8", "t9 t5"], "test": ["t4", "t4 t6", "t4 " * 12]}.items():
        records = [{"prompt": prompt, "label": label, "pictures": ["0.png"]} for prompt in prompts]
        for each in records:
            each["messages"] = [{"role": "user", "content": each["prompt"]}, {"role": "assistant", "content": "t6"}]
        (base / f"{name}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records) * (rows // 4))


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Writes a model's real config, for the student and the teacher."""
    monkeypatch.setenv("BASE", str(tmp_path))
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "")

    def published(model):
        for name in (model, "teacher"):
            (tmp_path / name).mkdir()
            (tmp_path / name / "config.json").write_text(json.dumps(PUBLISHED[model]))
        return tmp_path / model

    return published


def test_every_model_has_a_script():
    assert {path.stem for path in SCRIPTS.glob("models/*.sh")} == set(PUBLISHED) == set(CASES)


@pytest.mark.parametrize(
    ("model", "script"), [(model, script) for model, (script, _) in CASES.items()] + [("Qwen3-4B", "lora")]
)
def test_a_script_converts_at_its_models_real_shape(convert, published, tmp_path, model, script):
    folder = published(model)
    recipe, report = convert(flags_of(script, model, tmp_path), base="")
    config = valid(recipe)
    assert {key: value(config, key) for key in EXPECTED[script]} == EXPECTED[script]
    assert config.model.path == str(folder) and " checked against the model" in report
    differing = [] if script in ("lora", "images") else ["--ref-load"]  # No conversion has been written.
    differing += {"evaluation": ["--rollout-top-p"], "distill": ["--opd-teacher-load"]}.get(script, [])
    assert [line.split()[1] for line in report.splitlines()[:-1]] == differing


@pytest.mark.parametrize("model", ["Llama-3.2-3B", "Qwen3.5-35B-A3B", "DeepSeek-V3", "gpt-oss-20b", "SmolLM3-3B"])
def test_each_wrong_size_is_named(convert, published, tmp_path, model):
    published(model)
    flags = flags_of(CASES[model][0], model, tmp_path)
    report = convert([*flags, "--explain"], base="")[1]
    checked = [line[12:].split()[0] for line in report.splitlines() if line.startswith("checked")]
    given = parse(flags).given
    wrong = {name: str(given[name] * 3) for name in checked if type(given[name]) in (int, float)}
    wrong |= {name: "[0,1]" for name in checked if name in PATTERNS}
    errors = convert([*flags, *(word for pair in wrong.items() for word in pair)], base="", status=2)[1]
    assert len(wrong) > 6 and {line.split()[0] for line in errors.splitlines() if "does not match" in line} == set(
        wrong
    )


@pytest.mark.parametrize(
    ("model", "flag"),
    [
        *(("Qwen3-4B", flag) for flag in ("--add-qkv-bias", "--multi-latent-attention", "--apply-layernorm-1p")),
        *(("Qwen3-4B", flag) for flag in ("--num-experts 8", "--attention-output-gate", "--window-size 128,0")),
        ("Qwen3-30B-A3B", "--moe-router-enable-expert-bias"),
        ("Qwen3-30B-A3B", "--moe-router-pre-softmax"),
        ("Qwen3-30B-A3B", "--moe-layer-freq [1]*10**9"),
        ("Qwen3-30B-A3B", "--moe-layer-freq print(1)"),
        ("DeepSeek-V3", "--moe-shared-expert-gate"),
    ],
)
def test_a_part_that_the_model_lacks_is_named(convert, published, model, flag):
    assert convert(f"--hf-checkpoint {published(model)} {flag}", status=2)[1].startswith(f"{flag} does not match")


def test_a_script_may_leave_out_the_models_mtp_layers(convert, published):
    (folder := published("GLM-4.7-Flash")).joinpath("config.json").write_text(
        json.dumps(PUBLISHED["GLM-4.7-Flash"] | {"num_nextn_predict_layers": 1})
    )
    convert(f"--hf-checkpoint {folder} --mtp-num-layers 0")
    assert "which has 1" in convert(f"--hf-checkpoint {folder} --mtp-num-layers 2", status=2)[1]


def test_a_family_that_miles_lacks_is_said_once(convert, published, tmp_path):
    (published("DeepSeek-V3") / "config.json").write_text('{"model_type": "glm_moe_dsa"}')
    strange = ["--dsa-indexer-topk", "2048", "--rotary-interleaved", *(f"--hyper-{word}" for word in "abcd")]
    flags = flags_of("moe", "DeepSeek-V3", tmp_path) + strange
    [line] = convert(flags, base="", status=2)[1].splitlines()
    assert line.startswith("--hf-checkpoint") and "the model_type glm_moe_dsa is not supported" in line
    (tmp_path / "DeepSeek-V3" / "config.json").unlink()
    unknown, refused, _weights, _rest = convert(flags, base="", status=2)[1].splitlines()
    assert unknown.startswith("4 flags are not known") and "docs/models.md" in unknown and "are not supp" in refused


@pytest.mark.slow
@pytest.mark.parametrize("model", [model for model, (script, nodes) in CASES.items() if nodes and script != "images"])
def test_a_script_plans_on_simulated_gpus(convert, published, tmp_path, monkeypatch, model):
    (script, count), folder = CASES[model], published(model)
    for each in (folder, tmp_path / "teacher"):
        write_tokenizer(each, 64)
    write_data(tmp_path, 128)
    monkeypatch.setattr("miles.models.folder.with_checked_weights", lambda spec: spec)
    recipe, _ = convert(flags_of(script, model, tmp_path, count), base="")
    request = read_request(recipe, ["run.device=cuda"])
    nodes = [Node(str(i), str(i), Host("box", 64, 1500 * GIB, 750 * GIB, 8, 139 * GIB), 8) for i in range(count)]
    assert len(make_plan(request.config, nodes, request.problems).placement.trainer) == 8 * count


def write_tiny_model(base, model, script):
    """With the real model's switches. Returns the flags that give its sizes."""
    real = PUBLISHED[model]
    write = write_seeing_model if script == "images" else write_model
    own = {"rope_scaling": real["rope_scaling"]} if real["model_type"] == "llama" else {}
    is_tied = real.get("tie_word_embeddings", real["model_type"] == "gemma3_text")
    folder = write(base / model, real["model_type"], tie_word_embeddings=is_tied, **own) or base / model
    values, account = flag_values(miles.model_shape(str(folder))), parse(flags_of(script, model, base))
    flags = []
    for name in account.named(Verdict.CHECKED):
        if name in values and account[name] is not True:
            size = values[name][0] if isinstance(values[name], tuple) else values[name]
            flags += [
                name,
                list(map(int, size)) if name in PATTERNS else int(size) if type(account[name]) is int else size,
            ]
    return flags


@pytest.mark.slow
@pytest.mark.parametrize("model", CASES)
def test_a_script_trains_a_tiny_model(tmp_path, model):
    script = CASES[model][0]
    flags = write_tiny_model(tmp_path, model, script) + ONE_CPU.split()
    flags += ["--global-batch-size", 2 if script == "sft" else 16]
    write_data(tmp_path)
    if script == "distill":
        write_conversion(write_model(tmp_path / "teacher", "qwen2", noise=0.2), tmp_path / "teacher_torch_dist")
    if script == "evaluation":  # With a stop token, each sample is an episode of the bridge's.
        flags += ["--rollout-max-context-len", 6, "--rollout-stop-token-ids", 2]
    run(["bash", SCRIPTS / f"{script}.sh", *flags], MODEL=model, BASE=str(tmp_path))

    result, before = Run.of(tmp_path / "out"), saved_tensors(tmp_path / model)
    after = saved_tensors(result.folder / ("adapter" if script == "lora" else "hf"))
    assert len(result.steps) == 2 and all(record["train/grad_norm"] > 0 for record in result.steps)
    if script != "sft":
        assert all(0 < record["train/train_rollout_logprob_abs_diff"] < 1e-4 for record in result.steps)
    if script == "lora":
        assert any(tensor.any() for name, tensor in after.items() if "lora_B" in name)
        return
    changed = [name for name in after if not torch.equal(after[name], before[name])]
    assert any("self_attn" in name for name in changed)
    if script == "images":
        assert any("visual" in name for name in changed) and all(row["images"] for row in result.samples(1))
    if script == "distill":
        assert all(record["train/teacher_kl"] != 0 for record in result.steps)
    if script == "evaluation":
        first = result.metrics[0]
        assert (first["eval/words/samples"], first["eval/sums/samples"]) == (6, 2)  # The long prompt is one of them.
        assert first["eval/words"] > 0 and first["eval/sums"] == 0  # No reply has a box.
        lengths = {
            name: max(len(json.loads(line)["response_ids"]) for line in path.read_text().splitlines())
            for name in ("words", "sums")
            for path in [result.folder / "eval" / name / "step_0.jsonl"]
        }
        assert lengths == {"words": 6, "sums": 2}
        assert max(len(row["prompt_ids"] + row["response_ids"]) for row in result.samples(1)) > 6
