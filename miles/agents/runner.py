"""One attempt on its host: makes the sandbox, runs the agent and the task's tests in it, and removes it."""

import os
import subprocess
import tarfile
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

from miles.agents.artifacts import Bundle, TooLarge, pack_command, unpack_command
from miles.agents.sandbox.base import SandboxFailure, SandboxSpec
from miles.agents.sandbox.kinds import sandbox_type
from miles.agents.sandbox.limits import DISK, OPTIONS, watch_over
from miles.agents.shell import POLL_S, Exit, OverLimit, Shell
from miles.agents.stand_in import write_python_bin
from miles.agents.task import ROOT, Environment, Healthcheck, Task, read_rewards

_KILLED, _CANNOT_RUN = 137, 125  # From the second up, a status is the shell's or the sandbox's, and not the script's.
FIND = 'for each; do command -v "$each" || { echo "There is no $each in it." >&2; exit 1; }; done'
TASK_PROGRAMS = ["cat", "chmod", "mkdir", "rm", "tar"]
# The agent could have left a reward or tests of its own.
_CLEAR_REWARD = "chmod -R u+rwX /logs; rm -rf /logs/verifier && mkdir -m 777 /logs/verifier"
_INSTALL_TESTS = (
    "chmod -R u+rwX /tests; chmod 755 /tests; rm -rf /tests/* /tests/.[!.]* && tar -xmof - -C /tests "
    "&& chmod -R a+rX /tests"
)
_READ_REWARD = "cat /logs/verifier/reward.json 2>/dev/null || cat /logs/verifier/reward.txt"


def ended_tests(cause: str, output: str = "") -> tuple[dict[str, float], str]:
    return {"reward": 0.0}, f"{output}\n[The tests were ended: {cause}]".lstrip("\n")


class Runner:
    """One attempt's sandbox, and what runs in it.

    Its methods run in turn on one thread, which lives as long as the attempt: bubblewrap dies with it.
    """

    def __init__(self, kind: str, spec: SandboxSpec) -> None:
        self._spec, self._sandbox = spec, sandbox_type(kind)(spec)
        self._shell = Shell(self._sandbox, spec.max_disk_bytes)
        self._is_creating = self._has_passed_limit = False
        self._user: str | None = None
        self._timed_out = threading.Event()

    def create(self, environment: Environment | None, env: Mapping[str, str], user: str | None = None) -> None:
        """`user` is the one that the agent runs as."""
        self._shell.env, self._user, self._is_creating = dict(env), user, True
        try:
            self._shell.raise_if_cancelled()
            os.mkdir(self._spec.scratch, 0o700)
            if environment and environment.python:
                write_python_bin(self._spec, environment.python)
            self._url = self._sandbox.create()
            self._shell.watch = watch_over(self._sandbox)
            if environment and environment.is_tasks_image:
                self._sandbox.start_entrypoint(environment.env)
        finally:
            self._is_creating = False
        if environment:
            self._furnish(environment)

    def require(self, programs: Sequence[str], user: str | None) -> None:
        """Fails unless the sandbox has this user and these programs."""
        if (ended := self._shell.run_ours(["sh", "-c", FIND, "-", *programs], user=user)).status:
            raise SandboxFailure(ended.stderr[-2000:].strip())

    def run(self, command: Sequence[str], prompt: str, key: str) -> Exit:
        gateway = {
            "OPENAI_BASE_URL": f"{self._url}/v1",
            "OPENAI_API_KEY": key,
            "ANTHROPIC_BASE_URL": self._url,
            "ANTHROPIC_API_KEY": key,
            "MILES_METADATA_URL": f"{self._url}/metadata",
            "NO_PROXY": urlsplit(self._url).hostname or "",
        }
        with tempfile.TemporaryFile() as stdin:
            stdin.write(prompt.encode(errors="replace"))
            ended = self._shell.settled(self._shell.run(command, gateway, stdin, self._user, until=self._timed_out))
        if (ended.status < 0 or ended.status == _KILLED) and not ended.cut:
            raise SandboxFailure(f"The agent was killed (status {ended.status}), perhaps for want of memory.")
        if ended.status and ended.cut not in OPTIONS:  # Either the agent failed, or its sandbox did.
            try:
                self._shell.must(["sh", "-c", ":"])
            except OverLimit as over:
                ended = replace(ended, cut=ended.cut or over.ending)
        self._has_passed_limit = ended.cut in OPTIONS
        return ended

    def collect(self, task: Task, bundle: str | None, seconds: float) -> list[str] | str:
        """Runs the task's hooks, and writes its artifacts to the file `bundle`, for a separate verifier.

        Returns their paths, or else the limit that ended this, which the agent can cause.
        """
        self._shell.watch.make_room_for_tests()
        try:
            if self._has_passed_limit and (passed := self._shell.watch.settle()):
                raise OverLimit(passed)  # By files, which halting does not free.
            for hook in task.hooks:  # As in Harbor, one that fails leaves the tests to find what is missing.
                ended = self._shell.run(["bash", "-c", hook.command], {}, None, hook.user, seconds=hook.timeout_s)
                self._shell.settled(ended)
            return self._pack(task, Path(bundle), time.monotonic() + seconds) if bundle else []
        except OverLimit as over:
            return over.ending
        except TooLarge:
            return DISK

    def test(self, task: Task, bundle: str | None, paths: list[str]) -> tuple[dict[str, float], str]:
        """The rewards, and the tests' output. Tests that hang or pass a limit score 0: the agent can cause both."""
        try:
            if bundle:
                with open(bundle, "rb") as archive:
                    os.unlink(bundle)
                    # It may fail, since the agent can leave a file where the image has a folder. The tests decide.
                    self._shell.run_ours(unpack_command(paths), archive)
                self._shell.watch.settle()
                self._shell.watch.make_room_for_tests()
            return self._test(task)
        except OverLimit as over:
            return ended_tests(over.ending)

    def _test(self, task: Task) -> tuple[dict[str, float], str]:
        if task.has_bundled_tests:
            self._shell.must(["sh", "-c", f"{_CLEAR_REWARD} && chmod +x /tests/test.sh"])
        else:
            install = f"{_CLEAR_REWARD} && {{ {_INSTALL_TESTS}; }} && chmod +x /tests/test.sh"
            self._copy_in([(task.folder / "tests", ".")], ["sh", "-c", install])
        command = [task.tests_shell, "-c", "/tests/test.sh 2>&1"]
        ended = self._shell.run(command, task.tests_env, None, task.tests_user, seconds=task.tests_timeout_s)
        ended = self._shell.settled(ended)
        if ended.cut:
            return ended_tests(ended.cut, ended.stdout)
        written = self._shell.run_ours(["sh", "-c", _READ_REWARD]).stdout
        if not written and 0 < ended.status < _CANNOT_RUN:  # As with `set -e`. Leaving it out would hide every failure.
            return {"reward": 0.0}, ended.stdout
        try:
            return read_rewards(written), ended.stdout
        except ValueError as error:
            found = f"an unusable reward, {written!r:.100} ({error})" if written else "no reward"
            output = (ended.stdout + ended.stderr)[-2000:]
            raise SandboxFailure(f"The tests of {task.folder} left {found} in /logs/verifier:\n{output}") from None

    def remove(self) -> None:
        self._shell.watch.close()
        self._sandbox.remove()
        scratch = self._spec.scratch
        if subprocess.run(["rm", "-rf", "--", scratch], stderr=subprocess.DEVNULL).returncode:
            subprocess.run(["chmod", "-R", "u+rwX", "--", scratch])  # The agent may have locked its own folders.
            if failure := subprocess.run(["rm", "-rf", "--", scratch], capture_output=True, text=True).stderr:
                raise SandboxFailure(failure[:500])

    def time_out(self) -> None:
        """From another thread: ends the agent. Its tests can still run."""
        self._timed_out.set()

    def cancel(self) -> None:
        """From another thread: ends whatever is going on, so that `remove` gets its turn."""
        self._shell.is_cancelled = True
        if self._is_creating:
            threading.Thread(target=self._sandbox.halt, daemon=True).start()

    def _furnish(self, environment: Environment) -> None:
        if environment.copies:
            self._copy_in(environment.copies, ["tar", "-xmof", "-", "-C", environment.copies_root])
        if environment.healthcheck:
            self._wait_until_healthy(environment.healthcheck)

    def _wait_until_healthy(self, check: Healthcheck) -> None:
        """Failures in the start period do not count."""
        started, failures = time.monotonic(), 0
        while True:
            is_starting = time.monotonic() < started + check.start_period_sec
            ended = self._shell.run(["bash", "-c", check.command], {}, seconds=check.timeout_sec)
            if not (ended.status or ended.cut):
                return
            failures += not is_starting
            if failures and failures >= check.retries:
                raise SandboxFailure(f"Its healthcheck `{check.command}` fails. {ended.stderr[-2000:]}".strip())
            again = time.monotonic() + (check.start_interval_sec if is_starting else check.interval_sec)
            while time.monotonic() < again:
                self._shell.raise_if_cancelled()
                time.sleep(POLL_S)

    def _pack(self, task: Task, path: Path, deadline: float) -> list[str] | str:
        with tarfile.open(path, "w") as archive:
            bundle, packed = Bundle(archive, self._spec.max_disk_bytes), path.with_suffix(".part")
            for artifact in task.artifacts:
                with packed.open("wb") as sink:
                    seconds = deadline - time.monotonic()
                    ended = self._shell.run(pack_command(artifact), {}, None, ROOT, seconds=seconds, sink=sink)
                if ended.cut:
                    return ended.cut
                if ended.status:  # Either the agent has spoilt its files, or the sandbox is lost.
                    self._shell.must(["sh", "-c", ":"])
                bundle.add(artifact, packed)
                packed.unlink()
        self._sandbox.halt()
        return bundle.paths

    def _copy_in(self, copies: Sequence[tuple[Path, str]], unpack: Sequence[str]) -> None:
        with tempfile.TemporaryFile() as archive:
            with tarfile.open(fileobj=archive, mode="w", dereference=False) as tar:
                for source, target in copies:
                    for each in sorted(source.iterdir()) if source.is_dir() else [source]:
                        tar.add(each, target if each == source else f"{target}/{each.name}")
            self._shell.must(unpack, archive)
