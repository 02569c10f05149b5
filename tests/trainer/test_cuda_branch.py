"""Whole steps of the CUDA branch at real models' shapes, on meta tensors."""

import json
import os
import subprocess
import sys

import pytest
import torch

from benchmarks.meta_trace import Trace
from tests.support.scripts import ROOT

CASES = ["dense", "experts", "divided", "every term"]
# An update reads its sums and its gradient's norm, both after its last micro-batch.
READS = ["passes.py:forward_backward", "optimizer.py:step"]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    env = os.environ | {"TRITON_CACHE_DIR": str(tmp_path_factory.mktemp("triton"))}
    command = [sys.executable, "-m", "tests.support.meta_report"]
    result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-5000:]
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("case", CASES)
def test_no_pass_waits_for_the_device_or_uses_a_host_tensor(report, case):
    found = report["cases"][case]
    assert found["syncs"] == READS * (2 if case == "every term" else 1)  # With a critic, there are two updates.
    assert found["host_tensors"] == []


@pytest.mark.parametrize("case", CASES)
def test_the_plan_has_room_for_the_peak_and_little_more_and_a_step_leaves_nothing_behind(report, case):
    found = report["cases"][case]
    assert found["state"][0] == pytest.approx(found["state"][1], rel=1e-3)
    peak, planned = found["activations"]
    assert 1.05 * peak < planned < 1.35 * peak
    assert found["leftover"] < 1024


def test_every_kernel_is_built_for_hopper_and_fits_a_small_gpus_shared_memory(report):
    built = [each for case in report["cases"].values() for each in case["built"]]
    assert {each["name"] for each in built} == set(report["programs"])
    assert max(each["shared"] for each in built) <= 99 << 10
    assert {each["name"] for each in built if each["tensor_cores"]} == {"add_grouped_product"}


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
