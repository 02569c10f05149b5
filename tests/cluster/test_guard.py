import signal
import subprocess
import sys

import psutil
import pytest

from tests.support.runs import is_running, wait_until

OWNER = """
import os, pathlib, sys, time
from miles.cluster.guard import Guarded
Guarded(["bash", "-c", "(setsid sleep 600 &); sleep 600"], pathlib.Path(sys.argv[1]), os.environ, sys.stdout)
time.sleep(600)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_dead_owner_leaves_nothing_and_a_bystander_lives(tmp_path, number):
    (scratch := tmp_path / "scratch").mkdir()
    with subprocess.Popen(["sleep", "600"]) as bystander:
        owner = psutil.Popen([sys.executable, "-c", OWNER, scratch], stderr=subprocess.DEVNULL)
        try:
            wait_until(
                lambda: sum(child.name() == "sleep" for child in owner.children(recursive=True)) == 2,
                "both sleepers",
                30,
            )
            started = owner.children(recursive=True)
            owner.send_signal(number)
            owner.wait(30)
            wait_until(lambda: not any(map(is_running, started)), "them to end", 30)
            assert not scratch.exists() and bystander.poll() is None
        finally:
            bystander.kill()
