"""Whole steps of the CUDA branch at real models' shapes, on meta tensors."""

import functools
import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks.fla_without_gpu import HOPPER_SHARED_BYTES
from benchmarks.meta_trace import Trace
from tests.support.fla_mark import needs_fla
from tests.support.scripts import ROOT

# The cases that share a process, and their marks.
GROUPS = {
    ("dense", "experts", "divided", "every term", "GLM-4.7-Flash", "gpt-oss-20b", "Gemma 3"): [],
    ("Qwen3.5-4B",): [needs_fla, pytest.mark.slow],
    ("Qwen3.5-35B-A3B", "divided delta nets", "many chains", "long prompt", "OLMo 3"): [needs_fla, pytest.mark.slow],
}
CASES = [pytest.param(case, marks=marks) for cases, marks in GROUPS.items() for case in cases]
TOWERS = ["frozen tower", "trained tower"]
# An update reads its sums and its gradient's norm, both after its last micro-batch.
READS = ["passes.py:forward_backward", "optimizer.py:step"]


@pytest.fixture(scope="module")
def run_report(tmp_path_factory):
    env = os.environ | {"TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}

    @functools.cache
    def run(*arguments):
        command = [sys.executable, "-m", "tests.support.meta_report", *arguments]
        result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[-5000:]
        return json.loads(result.stdout.splitlines()[-1])

    return run


@pytest.fixture
def found(run_report, case):
    return run_report(*next(cases for cases in GROUPS if case in cases))["cases"][case]


@pytest.mark.parametrize("case", CASES)
def test_no_pass_waits_for_the_device_or_uses_a_host_tensor(found, case):
    assert found["syncs"] == READS * (2 if case == "every term" else 1)  # With a critic, there are two updates.
    assert found["host_tensors"] == []


@pytest.mark.parametrize("case", CASES)
def test_the_plan_has_room_for_the_peak_and_little_more_and_a_step_leaves_nothing_behind(found, case):
    assert found["state"][0] == pytest.approx(found["state"][1], rel=1e-3)
    peak, planned = found["activations"]
    assert 1.05 * peak < planned < 1.35 * peak
    assert found["leftover"] < 1024


@pytest.mark.parametrize("case", CASES)
def test_a_steps_kernels_fit_a_small_gpus_shared_memory(found, case):
    assert max(each["shared"] for each in found["built"]) <= 99 << 10


@pytest.mark.slow
@pytest.mark.parametrize("case", TOWERS)
def test_nor_does_a_tower_wait_or_use_a_host_tensor_and_the_plan_has_its_state(run_report, case):
    """On meta tensors its attention is a plain product, so its peak is not a GPU's."""
    found = run_report(*TOWERS)["cases"][case]
    assert (found["syncs"], found["host_tensors"]) == (READS, [])
    assert found["state"][0] == pytest.approx(found["state"][1], rel=1e-3)


def test_every_kernel_is_built_for_hopper(run_report):
    report = run_report(*next(iter(GROUPS)))
    built = [each for case in report["cases"].values() for each in case["built"]]
    assert {each["name"] for each in built} == set(report["programs"])
    assert {each["name"] for each in built if each["tensor_cores"]} == {"add_grouped_product"}


@pytest.mark.parametrize("case", [each for each in CASES if each.values[0] in ("Qwen3.5-4B", "many chains")])
def test_a_step_launches_no_kernel_of_fla_that_the_check_at_the_start_has_not_tuned(found, case):
    assert {each["is_checked"] for each in found["fla"]} == {True}


@needs_fla
@pytest.mark.slow
def test_the_kernels_of_fla_are_built_for_hopper(run_report):
    built = run_report("Qwen3.5-4B", "--fla")["cases"]["Qwen3.5-4B"]["fla"]
    assert max(each["shared"] for each in built) <= HOPPER_SHARED_BYTES
    assert any(each["tensor_cores"] for each in built)


@pytest.mark.parametrize(
    ("mistake", "found"),
    [
        (lambda x: x.sum().item(), "syncs"),
        (lambda x: x.tolist(), "syncs"),
        (lambda x: bool(x[0]), "syncs"),
        (lambda x: torch.ones(2).to(x.device), "syncs"),
        (lambda x: x[torch.tensor([0])], "host_tensors"),
    ],
)
def test_the_trace_sees_what_would_stall_a_gpu(mistake, found):
    with Trace() as trace:
        mistake(torch.empty(2, device="meta"))
    assert getattr(trace, found)
