"""The checks of `miles doctor`. With `-m gpu` they run on one GPU, and otherwise they are rehearsed on a CPU.

They download nothing. Each test reports all of its checks, and none depends on another.
"""

import importlib.util
import json
from pathlib import Path

import pytest

from miles.devices.sglang_cpu import SPAWN
from miles.doctor.kernels import CASES
from miles.doctor.models import FAMILIES
from miles.doctor.probe import FAMILY_PROBES, PROBES, run_probe
from miles.doctor.runs import _write_task, check_adapter, check_colocated, check_experts, check_family
from tests.support.fla_mark import needs_fla
from tests.support.runs import miles, read_lines, train
from tests.support.vision import image_task

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
SLOW_CPU = pytest.param("cpu", marks=pytest.mark.slow)


def assert_all_pass(findings, count):
    report = "\n".join(map(str, findings := list(findings)))
    print(report)
    assert all(finding.passed for finding in findings) and len(findings) == count, report


@pytest.fixture
def overrides(device, monkeypatch):
    words = [f"run.device={device}", "placement.trainer_devices=1"]
    if device == "cpu":  # The engine then starts and schedules as it does on CUDA.
        monkeypatch.setenv(SPAWN, "1")
        return [*words, "engine.args.disable_overlap_schedule=false"]
    if not importlib.util.find_spec("flashinfer"):  # As on a host that could not install SGLang's kernels.
        words += ["engine.args.attention_backend=triton", "engine.args.sampling_backend=pytorch"]
    return words


@pytest.mark.parametrize("name", PROBES)
@pytest.mark.parametrize("device", [GPU, "cpu"])
def test_a_probe(name, device, tmp_path):
    if device == "cuda":
        findings = run_probe(name, device, "bfloat16", tmp_path)
    elif name == "memory":
        findings = run_probe(name, device, "float32", tmp_path)
    else:  # The interpreter of Triton 3.7 cannot multiply matrices of bfloat16.
        findings = run_probe(name, device, "float32", tmp_path, "tests.support.interpreted")
    assert_all_pass(findings, 1 + len(CASES) * (name == "kernels"))


@pytest.mark.parametrize("device", [GPU, SLOW_CPU])
def test_a_colocated_run_offloads_syncs_learns_and_resumes(overrides, tmp_path):
    assert_all_pass(check_colocated(tmp_path, overrides), 7)


@pytest.mark.parametrize("device", [GPU, SLOW_CPU])
def test_a_run_with_experts_replays_their_routing(overrides, tmp_path):
    assert_all_pass(check_experts(tmp_path, overrides), 1)


@needs_fla
@pytest.mark.timeout(1300)
@pytest.mark.parametrize("name", FAMILY_PROBES)
@pytest.mark.parametrize("device", [GPU, SLOW_CPU])
def test_a_familys_probe(name, device, tmp_path):
    if device == "cuda":
        assert_all_pass(run_probe(name, device, "bfloat16", tmp_path), 1)
    else:
        assert_all_pass(run_probe(name, device, "float32", tmp_path, "tests.support.interpreted"), 1)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("device", [GPU, SLOW_CPU])
def test_a_familys_run_offloads_syncs_and_agrees_with_its_engine(family, device, overrides, tmp_path):
    if device == "cpu" and family.startswith("qwen3_5"):  # Only a GPU's kernels save the states that overlap needs.
        overrides.remove("engine.args.disable_overlap_schedule=false")
    assert_all_pass(check_family(tmp_path, family, overrides), 2)


@pytest.mark.parametrize("device", [GPU, SLOW_CPU])
def test_the_engine_serves_an_adapter_on_delta_nets_and_attention(device, overrides, tmp_path):
    if device == "cpu":
        overrides.remove("engine.args.disable_overlap_schedule=false")
    assert_all_pass(check_adapter(tmp_path, "qwen3_5", overrides), 1)


@pytest.mark.parametrize("device", [GPU, SLOW_CPU])
def test_adapters_share_a_base_that_is_offloaded(overrides, tmp_path):
    """The rate is so high that a token with another job's adapter, or with none, would raise the alarm."""
    (recipe := tmp_path / "recipe.yaml").write_text(json.dumps(_write_task(tmp_path, "dense")))
    own = ["lora.rank=4,16", "optim.lr=1e-2", "run.steps=3", "placement.offload=auto", f"run.dir={tmp_path / 'sweep'}"]
    own.append(f"rollout.filter={Path(__file__).parents[1] / 'support' / 'scarce_memory.py'}:keep")
    result = miles("train", recipe, "-m", *own, *overrides)
    assert result.returncode == 0 and "share one base" in result.stdout, result.stdout + result.stderr
    records = [each for path in tmp_path.glob("sweep/*/metrics.jsonl") for each in read_lines(path)]
    assert [(each["train/logprob_alarm"], each["train/offloaded_bytes"] > 0) for each in records] == [(0, True)] * 6


@pytest.mark.parametrize("device", [GPU, SLOW_CPU])
def test_a_tower_is_trained_and_the_engine_sees_what_the_trainer_sees(overrides, tmp_path):
    """In bfloat16, with Qwen3-VL's heads and RoPE. Each step shows the same images to a tower that has changed."""
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]}
    settings = image_task(tmp_path, "qwen3_vl", head_dim=128, rope_parameters=rope)
    settings |= dict(each.split("=") for each in overrides) | {"model.vision": "trained", "model.dtype": "bfloat16"}
    gaps = [record["train/on_policy_logprob_abs_diff"] for record in train(tmp_path / "run", settings).steps]
    assert len(gaps) == 3 and max(gaps) < 0.02, gaps
