"""The runner that CI trusts to run every test, and to fail if one does."""

import os
import subprocess
import sys

import pytest

from tests.support.scripts import ROOT
from tests.support.side_by_side import can_isolate

# Each of the two files that meet waits for the other, so they must be in different processes.
MEETS = """
import os, pathlib, time

def test_meets():
    own = [pathlib.Path(folder, "{name}-{unique}") for folder in ("/tmp", "/dev/shm")]
    for path in own:
        path.touch()
    pathlib.Path("{name}.here").touch()
    while len(list(pathlib.Path().glob("*.here"))) < 2:
        time.sleep(0.01)
    assert [found for path in own for found in path.parent.glob("*-{unique}")] == own

def test_follows():
    pass
"""


@pytest.mark.skipif(not can_isolate(), reason="needs root")
def test_each_test_runs_once_out_of_the_others_sight_and_one_failure_fails_the_whole(tmp_path):
    for name in "ab":
        (tmp_path / f"test_{name}.py").write_text(MEETS.format(name=name, unique=os.getpid()))
    (tmp_path / "test_c.py").write_text("def test_fails():\n    assert False\n")
    command = [sys.executable, "-m", "tests.support.side_by_side", "-rA", "-p", "timeout", "--timeout=60"]
    env = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    outcomes = [line.split()[1:3] for line in result.stdout.splitlines() if line[3:].startswith(("PASSED", "FAILED"))]
    passes = [["PASSED", f"test_{name}.py::test_{test}"] for name in "ab" for test in ("follows", "meets")]
    assert sorted(outcomes) == [["FAILED", "test_c.py::test_fails"], *passes], result.stdout + result.stderr
    assert result.returncode == 1
