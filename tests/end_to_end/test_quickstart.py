"""The README's first command, on the real model from the hub."""

import os
import subprocess

import httpx
import pytest
import yaml
from huggingface_hub import constants

from miles.models.hub import PINS
from tests.support.runs import DEADLINE_S, Run
from tests.support.scripts import copy_scripts


def test_the_quick_start_trains_its_pinned_model_and_prints_little(tmp_path):
    try:
        httpx.head(constants.ENDPOINT)
    except httpx.TransportError:  # Only no answer at all. A refusal is what this test is for.
        pytest.skip("needs the model hub")
    command = ["bash", copy_scripts(tmp_path) / "quickstart.sh", "run.steps=3", "run.device=cpu", "run.dir=run"]
    env = {name: value for name, value in os.environ.items() if name != "MILES_VENV"}
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env, timeout=2 * DEADLINE_S)
    output, run = result.stdout + result.stderr, Run.of(tmp_path / "run")
    assert result.returncode == 0 and "Held-out accuracy" in output, output
    assert len(output.splitlines()) < 40, output
    model = yaml.safe_load((run.folder / "config.yaml").read_text())["model"]
    assert model["revision"] == PINS[model["path"]]
    assert run.metrics[-1]["eval/eval/reward"] > run.metrics[0]["eval/eval/reward"] > 0.1
    assert all(step["train/on_policy_logprob_abs_diff"] < 1e-4 for step in run.steps)
