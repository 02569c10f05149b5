"""The sandboxes' tests again, as a user who is not root: bubblewrap, and rootless Podman.

The user exists only in a mount namespace of the test's own, so nothing on the host changes.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.chat import needs_bubblewrap
from tests.support.images import needs_podman

PROJECT = Path(__file__).resolve().parents[2]
UID = 54321
ACCOUNTS = {
    "passwd": f"root:x:0:0::/root:/bin/sh\nordinary:x:{UID}:{UID}::HOME:/bin/sh\n",
    "group": f"root:x:0:\nordinary:x:{UID}:\n",
    "subuid": "ordinary:1000000:65536\n",
    "subgid": "ordinary:1000000:65536\n",
}
pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.getuid() != 0, reason="the other tests already run as one")]


def mounts(home):
    """Commands that make the user, and let it read Python and the project where they lie in a private folder."""
    for name, text in ACCOUNTS.items():
        (home / name).write_text(text.replace("HOME", str(home)))
        yield ["mount", "--bind", home / name, f"/etc/{name}"]
    needed = {Path(path).resolve() for path in (sys.base_prefix, sys.prefix, PROJECT)}
    private = {folder for path in needed for folder in path.parents if not folder.stat().st_mode & 0o001}
    for number, folder in enumerate(each for each in private if private.isdisjoint(each.parents)):
        for path in sorted(path for path in needed if path.is_relative_to(folder)):
            yield ["mount", "--mkdir", "--bind", path, home / str(number) / path.relative_to(folder)]
        yield ["mount", "--rbind", home / str(number), folder]


@pytest.mark.parametrize(
    "files",
    [
        pytest.param(["test_attempts.py", "test_tasks.py"], marks=needs_bubblewrap, id="bubblewrap"),
        pytest.param(
            ["test_containers.py"],
            marks=[needs_podman, pytest.mark.skipif(not shutil.which("newuidmap"), reason="needs uidmap")],
            id="podman",
        ),
    ],
)
def test_the_sandboxes_work_for_an_ordinary_user(files):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        (home := Path(folder)).chmod(0o755)
        (home / "run").mkdir(0o700)
        for each in (home, home / "run"):
            os.chown(each, UID, UID)
        user = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"]
        tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={home}/t", "--tb=short"]
        tests += ["-m", "slow or not slow", "-k", "not test_a_run_"]
        commands = [*mounts(home), [*user, *tests, *(f"tests/agents/{name}" for name in files)]]
        script = " && ".join(shlex.join(map(str, command)) for command in commands)
        env = {"HOME": folder, "XDG_RUNTIME_DIR": f"{home}/run", "PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
        # Rootless Podman leaves a process that holds its namespace. That ends with this shell, which is process 1.
        isolated = ["unshare", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc", "bash", "-c"]
        ended = subprocess.run([*isolated, f"{script}; exit $?"], env=env, cwd=PROJECT, capture_output=True, text=True)
    assert ended.returncode == 0 and " passed" in ended.stdout, ended.stdout[-12000:] + ended.stderr
    print(ended.stdout)
