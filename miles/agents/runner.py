"""One attempt on its host: makes the sandbox, runs the agent and the task's tests in it, and removes it."""

import contextlib
import math
import os
import selectors
import signal
import subprocess
import tarfile
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit

from miles.agents.sandbox.base import SandboxFailure, SandboxSpec
from miles.agents.sandbox.kinds import sandbox_type
from miles.agents.sandbox.limits import DISK, OPTIONS, Watch, watch_over
from miles.agents.task import Task, read_rewards

KEPT_BYTES = 2**20
MAX_OUTPUT_BYTES = 2**26
_POLL_S, _TERM_S = 0.05, 5.0
_KILLED, _CANNOT_RUN = 137, 125  # From the second up, a status is the shell's or the sandbox's, and not the script's.
_FILE_TOO_LARGE = 128 + signal.SIGXFSZ
# The agent could have left a reward or tests of its own.
_INSTALL_TESTS = (
    "chmod -R u+rwX /tests /logs; rm -rf /logs/verifier /tests/* /tests/.[!.]* && mkdir /logs/verifier "
    "&& tar -xmof - -C /tests && chmod +x /tests/test.sh"
)
TASK_PROGRAMS = ["cat", "chmod", "mkdir", "rm", "tar"]
_READ_REWARD = "cat /logs/verifier/reward.json 2>/dev/null || cat /logs/verifier/reward.txt"


@dataclass(frozen=True)
class Exit:
    """How a command in a sandbox ended.

    `cut` says why the command was ended, if it did not end by itself. The texts are the streams' last MiB.
    """

    status: int
    stdout: str
    stderr: str
    cut: str | None = None


class _OverLimit(SandboxFailure):
    """The sandbox passed a limit during a command of ours. Once the agent has run, that is the agent's doing."""

    def __init__(self, ending: str) -> None:
        super().__init__(f"The sandbox has passed {OPTIONS[ending]}. Raise it.")
        self.ending = ending


class Runner:
    """One attempt's sandbox, and what runs in it.

    Its methods run in turn on one thread, which lives as long as the attempt: bubblewrap dies with it.
    """

    def __init__(self, kind: str, spec: SandboxSpec) -> None:
        self._spec, self._sandbox = spec, sandbox_type(kind)(spec)
        self._is_creating = False
        self._is_cancelled = False
        self._timed_out = threading.Event()
        self._watch, self._has_passed_limit = Watch(), False

    def create(self, task: Task | None, env: Mapping[str, str]) -> None:
        self._env, self._is_creating = dict(env), True
        try:
            if self._is_cancelled:
                raise SandboxFailure("The attempt was cancelled.")
            os.mkdir(self._spec.scratch, 0o700)
            self._url = self._sandbox.create()
            self._watch = watch_over(self._sandbox)
        finally:
            self._is_creating = False
        self._copies = task.copies if task else []

    def run(self, command: Sequence[str], prompt: str, key: str) -> Exit:
        gateway = {
            "OPENAI_BASE_URL": f"{self._url}/v1",
            "OPENAI_API_KEY": key,
            "ANTHROPIC_BASE_URL": self._url,
            "ANTHROPIC_API_KEY": key,
            "MILES_METADATA_URL": f"{self._url}/metadata",
            "NO_PROXY": urlsplit(self._url).hostname or "",
        }
        if self._copies:
            self._copy_in(self._copies, "tar -xmof -")
        with tempfile.TemporaryFile() as stdin:
            stdin.write(prompt.encode(errors="replace"))
            ended = self._settled(self._execute(command, gateway, stdin, until=self._timed_out))
        if (ended.status < 0 or ended.status == _KILLED) and not ended.cut:
            raise SandboxFailure(f"The agent was killed (status {ended.status}), perhaps for want of memory.")
        if ended.status and ended.cut not in OPTIONS:  # Either the agent failed, or its sandbox did.
            try:
                self._must(["sh", "-c", ":"])
            except _OverLimit as over:
                ended = replace(ended, cut=ended.cut or over.ending)
        self._has_passed_limit = ended.cut in OPTIONS
        return ended

    def test(self, task: Task) -> tuple[dict[str, float], str]:
        """The rewards, and the tests' output. Tests that hang or pass a limit score 0: the agent can cause both."""
        self._watch.make_room_for_tests()
        try:
            if self._has_passed_limit and (passed := self._watch.settle()):  # By files, which halting does not free.
                raise _OverLimit(passed)
            return self._test(task)
        except _OverLimit as over:
            return {"reward": 0.0}, f"[The tests were ended: {over.ending}]"

    def _test(self, task: Task) -> tuple[dict[str, float], str]:
        self._copy_in([(task.folder / "tests", ".")], _INSTALL_TESTS)
        ended = self._execute(["sh", "-c", "/tests/test.sh 2>&1"], task.tests_env, seconds=task.tests_timeout_s)
        if (ended := self._settled(ended)).cut:
            return {"reward": 0.0}, f"{ended.stdout}\n[The tests were ended: {ended.cut}]"
        written = self._execute_ours(["sh", "-c", _READ_REWARD]).stdout
        if not written and 0 < ended.status < _CANNOT_RUN:  # As with `set -e`. Leaving it out would hide every failure.
            return {"reward": 0.0}, ended.stdout
        try:
            return read_rewards(written), ended.stdout
        except ValueError as error:
            found = f"an unusable reward, {written!r:.100} ({error})" if written else "no reward"
            output = (ended.stdout + ended.stderr)[-2000:]
            raise SandboxFailure(f"The tests of {task.folder} left {found} in /logs/verifier:\n{output}") from None

    def remove(self) -> None:
        self._watch.close()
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
        self._is_cancelled = True
        if self._is_creating:
            threading.Thread(target=self._sandbox.halt, daemon=True).start()

    def _copy_in(self, copies: Sequence[tuple[Path, str]], unpack: str) -> None:
        with tempfile.TemporaryFile() as archive:
            with tarfile.open(fileobj=archive, mode="w", dereference=False) as tar:
                for source, target in copies:
                    for each in sorted(source.iterdir()) if source.is_dir() else [source]:
                        tar.add(each, target if each == source else f"{target}/{each.name}")
            self._must(["sh", "-c", unpack], archive)

    def _must(self, command: Sequence[str], stdin: IO[bytes] | None = None) -> None:
        if (ended := self._execute_ours(command, stdin)).status:
            raise SandboxFailure(f"The sandbox cannot run `{command[-1][:40]}`: {ended.stderr[-2000:].strip()}")

    def _execute_ours(self, command: Sequence[str], stdin: IO[bytes] | None = None) -> Exit:
        """What the agent has left in a container can starve it."""
        ended = self._execute(command, {}, stdin)
        if ended.status and (ended := self._settled(ended)).cut in OPTIONS:
            raise _OverLimit(ended.cut)
        return ended

    def _settled(self, ended: Exit) -> Exit:
        """A command may have ended because it met one of the kernel's limits, or before it was measured."""
        if passed := self._watch.settle():
            self._sandbox.halt()
        elif ended.status == _FILE_TOO_LARGE:
            passed = DISK
        return replace(ended, cut=ended.cut or passed)

    def _execute(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        stdin: IO[bytes] | None = None,
        *,
        seconds: float = math.inf,
        until: threading.Event | None = None,
    ) -> Exit:
        if stdin:
            stdin.seek(0)
        streams = {"stdin": stdin or subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        deadline, cut = time.monotonic() + seconds, None
        with self._sandbox.launch(command, self._env | dict(env), **streams) as process, _Output(process) as output:
            try:
                while process.poll() is None and not cut:
                    output.read(_POLL_S)
                    if self._is_cancelled:
                        raise SandboxFailure("The attempt was cancelled.")
                    is_late = time.monotonic() > deadline or (until and until.is_set())
                    if is_late:
                        cut = "timeout"
                    else:
                        cut = "output_limit" if output.total > MAX_OUTPUT_BYTES else self._watch.poll()
            finally:
                if process.poll() is None or cut in OPTIONS:
                    self._end(process)
            # Not to their end: a server that the agent has left running may hold the pipes.
            while not cut and output.total <= MAX_OUTPUT_BYTES and output.read(0):
                pass
            return Exit(process.returncode, *output.texts(), cut)

    def _end(self, process: subprocess.Popen[bytes]) -> None:
        try:
            self._sandbox.halt()
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_TERM_S)
            process.kill()
            process.wait()


class _Output(selectors.DefaultSelector):
    """The ends of a process's two streams."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        super().__init__()
        self.total, self._process, self._kept = 0, process, [bytearray(), bytearray()]
        for stream, kept in zip((process.stdout, process.stderr), self._kept, strict=True):
            assert stream
            self.register(stream, selectors.EVENT_READ, kept)

    def read(self, seconds: float) -> bool:
        if not self.get_map():
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(seconds)
            return False
        ready = self.select(seconds)
        for key, _ in ready:
            if data := os.read(key.fd, 2**16):
                self.total += len(data)
                key.data.extend(data)
                del key.data[:-KEPT_BYTES]
            else:
                self.unregister(key.fileobj)
        return bool(ready)

    def texts(self) -> tuple[str, str]:
        return self._kept[0].decode(errors="replace"), self._kept[1].decode(errors="replace")
