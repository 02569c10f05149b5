import os
import subprocess
import sys

import psutil
import pytest

from miles.cluster.fork_server import ForkServer
from tests.support.runs import is_running, wait_until

PROGRAM = """
import os, subprocess, tempfile, time
from miles.cluster.fork_server import fork_each_run
lasting = tempfile.mkdtemp()
fork_each_run()
orphan = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True, text=True).strip()
print(os.getppid(), os.getpid(), orphan, lasting, tempfile.mkdtemp(), tempfile.mkstemp()[1], flush=True)
time.sleep(600)
"""
OWNER = """
import os, pathlib, sys, time
from miles.cluster.fork_server import ForkServer
server = ForkServer([sys.executable, "-c", sys.argv[1]], pathlib.Path(sys.argv[2]), os.environ)
server.guarded.process.stdout.readline()
assert server.end_run(30)
server.start_run()
print(server.guarded.process.stdout.readline().decode(), end="", flush=True)
time.sleep(600)
"""


class Started:
    """What one run of the program has made."""

    def __init__(self, output):
        words = output.readline().decode().split()
        self.parent, self.process, self.orphan = (psutil.Process(int(word)) for word in words[:3])
        self.lasting, *self.files = words[3:]

    def is_gone(self):
        return not (is_running(self.process) or is_running(self.orphan) or any(map(os.path.exists, self.files)))


@pytest.fixture
def server(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    server = ForkServer([sys.executable, "-c", PROGRAM], scratch, os.environ)
    with server.guarded.process.stdout:
        yield server
        server.stop()
    assert not scratch.exists()


@pytest.mark.parametrize("dies", [True, False], ids=["dies", "is ended"])
def test_a_run_leaves_nothing_and_the_next_is_a_fork_of_the_same_process(server, dies):
    first = Started(server.guarded.process.stdout)
    assert server.is_running()
    if dies:
        first.process.kill()
        wait_until(lambda: not server.is_running(), "its death to be seen", 30)
    assert server.end_run(30) and server.end_run(30)
    assert first.is_gone() and os.path.exists(first.lasting) and not server.is_running()
    server.start_run()
    second = Started(server.guarded.process.stdout)
    assert second.parent == first.parent and second.process != first.process and server.is_running()


def test_a_dead_fork_server_takes_its_run_with_it_and_starts_no_other(server):
    run = Started(server.guarded.process.stdout)
    run.parent.kill()
    assert not server.end_run(30)
    wait_until(lambda: run.is_gone() and not server.is_running(), "the run to go", 30)


def test_a_frozen_fork_server_is_a_bounded_wait(server):
    run = Started(server.guarded.process.stdout)
    run.parent.suspend()
    wait_until(lambda: run.parent.status() == psutil.STATUS_STOPPED, "it to freeze", 30)
    assert not server.end_run(0.1)
    server.stop()
    assert run.is_gone() and not is_running(run.parent)


def test_a_killed_owner_leaves_nothing_of_a_second_run(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    with subprocess.Popen([sys.executable, "-c", OWNER, PROGRAM, scratch], stdout=subprocess.PIPE) as owner:
        try:
            run = Started(owner.stdout)
        finally:
            owner.kill()
    wait_until(lambda: run.is_gone() and not is_running(run.parent) and not scratch.exists(), "all to go", 30)
