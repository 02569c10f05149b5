import json
import subprocess
import sys

import psutil

from miles.cluster.processes import end_workers
from tests.support.runs import is_running

WORKER = """
import json, subprocess
from miles.cluster.processes import own_processes
subprocess.Popen(["sleep", "600"], start_new_session=True)
input(json.dumps(own_processes()) + "\\n")
"""


def test_a_worker_ends_with_what_it_started_and_a_stranger_with_its_id_does_not():
    with psutil.Popen([sys.executable, "-c", WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        identities = json.loads(worker.stdout.readline())
        [child] = worker.children()
        assert end_workers([[(pid, started - 1) for pid, started in identities]], 1) == []
        assert is_running(worker) and is_running(child)
        assert end_workers([identities], 1) == []
        assert not is_running(worker) and not is_running(child)
