import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.limits import useful_flops
from miles.launch.request import read_request
from miles.models import read_model_spec
from tests.support.models import write_model

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.fixture
def against_trl(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module("against_trl")


def run(script, *arguments):
    return subprocess.run([sys.executable, BENCHMARKS / script, *arguments], capture_output=True, text=True)


def test_figures_leave_out_the_warm_up_step(against_trl):
    def step(seconds):
        return {"time/step": seconds, "time/rollout": 1, "time/train": seconds - 1, "rollout/response_tokens": 7}

    ours = against_trl.summarize([{"step": 0}, step(90) | {"time/startup": 40}, step(2), step(3), step(7)], 6.5)
    assert (ours.step, ours.train, ours.startup) == (4, 3, 40)
    pairs = [against_trl.Pair(ours, ours._replace(step=seconds), {}) for seconds in (40, 8, 10)]
    rows = against_trl.step_table({"short": pairs}).splitlines()
    assert "| miles | 4.0 | 1.0 | 3.0 | 2.50x | 10.00, 2.00, 2.50 |" in rows[2]
    assert len({row.count("|") for row in rows}) == 1


def test_useful_flops_count_a_shared_token_once_and_no_sample_without_an_advantage(tmp_path):
    model = read_model_spec(write_model(tmp_path))
    replies = [([7, 8], 1.0), ([9, 8], -1.0), ([5, 5], 0.0)]
    samples = [{"prompt_ids": [1, 2], "response_ids": ids, "advantage": value} for ids, value in replies]
    attention, mlp = model.parts
    layer = model.hidden_size * (2 * attention.query_size + 2 * attention.kv_size + 3 * mlp.units)
    tokens, head_rows, pairs = 4, 3, 1 + 2 + 3 + 3
    layers = model.num_layers * (layer * tokens + 2 * attention.query_size * pairs)
    assert useful_flops(model, samples) == 6 * (layers + model.vocab_size * model.hidden_size * head_rows)


def test_the_command_for_a_gpu_is_a_valid_config(against_trl, tmp_path):
    command = against_trl.miles_command("short", "cuda", tmp_path / "p.jsonl", tmp_path / "run" / "metrics.jsonl")
    request = read_request(None, command[command.index("train") + 1 :])
    assert not request.problems and request.config.run.device == "cuda"


@pytest.mark.slow
def test_the_real_driver_runs_a_step_on_simulated_nodes_through_relays():
    command = [sys.executable, "-m", "benchmarks.scale", "40"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=BENCHMARKS.parent)
    assert "| 40 | 640 |" in result.stdout, result.stderr


def test_a_file_that_is_not_gsm8k_is_refused(tmp_path):
    (tmp_path / "other.jsonl").write_text('{"prompt": "hi"}\n')
    result = run("against_trl.py", tmp_path / "other.jsonl")
    assert result.returncode == 2 and '"question" and "answer"' in result.stderr


def test_memory_counts_a_grandchild_in_another_session_and_passes_on_the_exit_status():
    hold = "import time; held = b'x' * 2**28; time.sleep(3)"
    spawn = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {hold!r}], start_new_session=True); exit(3)"
    result = run("memory.py", sys.executable, "-c", spawn)
    assert result.returncode == 3
    assert 0.25 <= float(re.search(r"PSS ([\d.]+) GiB", result.stderr)[1]) < 0.35


@pytest.mark.slow
def test_the_gpu_benchmark_times_both_trainers_on_a_cpu_too():
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64, "eos_token_id": 2}
    code = f"from benchmarks.trainer_gpu import *; measure(CONFIGS['Qwen3-0.6B'] | {shape}, 'cpu', 16)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=BENCHMARKS.parent)
    assert re.search(r"\| 1 \| transformers \|.*\| 1.00x", result.stdout), result.stderr
