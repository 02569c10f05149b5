"""Folders that an engine reads by itself: under `miles eval`, and as exports in SGLang's own model classes."""

import json
import os
import subprocess
import sys

import pytest
import torch

from miles.devices.engine_options import engine_environment, engine_options
from miles.models import read_model_spec
from miles.trainer.export import export_start
from tests.support.models import write_model
from tests.support.quantized import quantize
from tests.support.reference import load_model, logprobs
from tests.support.runs import DEADLINE_S, miles, read_lines, words

pytestmark = pytest.mark.slow

PROMPT = list(range(4, 24))
GENERATE = """
import json, sys
from sglang.srt.plugins import load_plugins
load_plugins()
from sglang.srt.entrypoints.engine import Engine

options, prompt = json.loads(sys.argv[1])
engine = Engine(**options)
reply = engine.generate(input_ids=prompt, sampling_params={"max_new_tokens": 8}, return_logprob=True)
print(json.dumps(reply["meta_info"]["output_token_logprobs"]), flush=True)
engine.shutdown()
"""


@torch.no_grad()
def assert_served(model, prompt, ids, found):
    torch.testing.assert_close(torch.tensor(found), logprobs(model, prompt, ids), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "kind"),
    [("qwen3_5_moe", None), ("gemma3", None), ("glm4_moe", None), ("kimi_k2", "fp8"), ("gpt_oss", "mxfp4")],
)
def test_eval_serves_a_published_folder(task, tmp_path, family, kind):
    folder = write_model(tmp_path / "model", family, max_shard_size="200KB")
    plain = quantize(folder, kind) if kind else folder
    settings = {key: task[key] for key in ("data.path", "reward.function", "run.device")}
    settings |= {"rollout.max_new_tokens": 8, "eval.temperature": 1, "cluster.backend": "in_process"}
    result = miles("eval", folder, *words(settings), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    [samples] = tmp_path.glob("runs/eval-*/eval.jsonl")
    model, rows = load_model(plain), read_lines(samples)
    assert len(rows) == 32 and not list(tmp_path.glob(".miles-eval-*"))
    for row in rows:
        assert_served(model, row["prompt_ids"], row["response_ids"], row["logprobs"])


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma3", "kimi_k2", "olmo3", "smollm3"])
def test_an_export_serves_in_sglangs_own_class(tmp_path, family):
    """The CPU set has no image processor, so Qwen's tower is left out. SGLang builds Gemma's, and does not use it."""
    export_start(read_model_spec(write_model(tmp_path / "model", family)), "float32", tmp_path / "hf")
    options = engine_options("cpu", 512) | {"model_path": str(tmp_path / "hf"), "dtype": "float32"}
    if family == "qwen3_5_moe":
        options |= {"max_mamba_cache_size": 8, "json_model_override_args": json.dumps({"language_model_only": True})}
    env = os.environ | engine_environment("cpu", False) | {"HF_HUB_OFFLINE": "1", "TMPDIR": str(tmp_path)}
    env |= {"SGLANG_HOST_IP": "127.0.0.1", "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{tmp_path}/store"}
    env |= {"SGLANG_MAMBA_CONV_DTYPE": "float32", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", GENERATE, json.dumps([options, PROMPT])]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=DEADLINE_S)
    assert result.returncode == 0, result.stderr
    found, ids, _ = zip(*json.loads(result.stdout.splitlines()[-1]), strict=True)
    assert_served(load_model(tmp_path / "model"), PROMPT, list(ids), found)
