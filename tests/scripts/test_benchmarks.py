import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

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
    rows = against_trl.table([against_trl.Pair("short", 8, miles=ours, trl=ours._replace(step=10))]).splitlines()
    assert "| miles | 4.0 | 1.0 | 3.0 | 2.50x |" in rows[2]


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
