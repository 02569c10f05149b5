"""Runs the tests in two processes: `python -m tests.support.side_by_side [pytest's arguments]`.

Most tests keep one core busy, or wait. Both processes collect the same tests, and each takes the next file that the
other has not. Some tests check that a run leaves nothing in /tmp and /dev/shm, so each process has its own of both.
That needs root. Without it, one process runs everything.
"""

import itertools
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

_PROCESSES = 2
_CHECKOUT = Path(__file__).resolve().parents[2]
# Its arguments are the new /tmp, the folders that must stay in sight there, `--`, and a command.
_WITH_OWN_TEMPORARY_FILES = """
own=$1; shift
while [ "$1" != -- ]; do mkdir -p "$own${1#/tmp}"; mount --rbind "$1" "$own${1#/tmp}"; shift; done; shift
mount --rbind "$own" /tmp
mount -t tmpfs tmpfs /dev/shm
exec "$@"
"""


def pytest_addoption(parser):
    parser.addoption("--claims", type=Path, help="the folder in which each process marks the files that it takes")


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    if session.testsfailed or session.config.option.collectonly:
        return None  # pytest's own loop reports these.
    claimed = _claimed(session.items, session.config.option.claims)
    for item, following in itertools.pairwise(itertools.chain(claimed, [None])):
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        if session.shouldfail or session.shouldstop:
            raise session.Failed(session.shouldfail or session.shouldstop)
    return True


def _claimed(items, claims):
    """A file's tests stay together, since they share its fixtures. Only one process can make a folder."""
    for _, group in itertools.groupby(items, lambda item: item.path):
        tests = list(group)
        try:
            (claims / tests[0].nodeid.partition("[")[0]).mkdir(parents=True)  # Parameters may differ by process.
        except FileExistsError:
            continue
        yield from tests


def can_isolate():
    probe = ["sh", "-c", "unshare --mount mount -t tmpfs tmpfs /dev/shm"]
    return subprocess.run(probe, capture_output=True).returncode == 0


def _run_pytest(number, scratch, arguments):
    (own := scratch / f"tmp-{number}").mkdir()
    own.chmod(0o1777)
    needed = [_CHECKOUT, Path.cwd(), Path.home(), Path(sys.prefix), Path(sys.base_prefix), scratch / "claims"]
    kept = sorted({path for path in needed if Path("/tmp") in path.parents})
    command = ["unshare", "--mount", "sh", "-ec", _WITH_OWN_TEMPORARY_FILES, "-", own, *kept, "--"]
    command += [sys.executable, "-m", "pytest", "-p", __spec__.name, f"--claims={scratch / 'claims'}", *arguments]
    # At its default, an idle thread of torch's spins on the core that the other process needs.
    env = os.environ | {"TMPDIR": "/tmp", "GOMP_SPINCOUNT": "1500"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        for line in process.stdout:
            os.write(1, b"%d| %s" % (number, line))
    return process.returncode


def main(arguments):
    if not can_isolate():
        os.execv(sys.executable, [sys.executable, "-m", "pytest", *arguments])
    with tempfile.TemporaryDirectory(prefix="tests-") as scratch, ThreadPoolExecutor(_PROCESSES) as threads:
        Path(scratch, "claims").mkdir()
        runs = [threads.submit(_run_pytest, number + 1, Path(scratch), arguments) for number in range(_PROCESSES)]
        statuses = [run.result() for run in runs]
    return next(filter(None, statuses), 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
