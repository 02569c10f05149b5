import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from miles.cluster.guard import Guarded
from tests.support.runs import is_running, wait_until

OWNER = """
import os, pathlib, signal, sys, time
from miles.cluster.guard import Guarded
signal.signal(signal.SIGINT, signal.SIG_DFL)  # A background job inherits it as ignored.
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


def test_a_blocked_sigterm_stays_blocked_unless_the_owner_sends_it(tmp_path):
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    guarded = Guarded(["sleep", "600"], tmp_path, os.environ, subprocess.DEVNULL)
    signal.pthread_sigmask(signal.SIG_SETMASK, before)
    [sleeper] = wait_until(guarded.pids, "the command", 30)
    subprocess.run(["bash", "-c", f"kill {guarded.process.pid} {sleeper}"], check=True)
    with pytest.raises(subprocess.TimeoutExpired):
        guarded.process.wait(0.5)
    guarded.stop()
    assert not psutil.pid_exists(sleeper)


def test_shared_weights_go_when_their_process_is_killed_with_its_children():
    script = "import torch, miles.devices.sharing as s; kept = s.shared_buffer(99, torch.device('cpu')); input('\\n')"
    with psutil.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        [file] = Path("/dev/shm").glob(f"torch_{owner.pid}_*")
        for process in [*owner.children(), owner]:
            process.kill()
    wait_until(lambda: not file.exists(), "the file to go", 30)
