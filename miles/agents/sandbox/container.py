"""A sandbox in Docker or Podman, through their common command line."""

import contextlib
import copy
import csv
import io
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from miles.agents.sandbox import relay
from miles.agents.sandbox.base import Outage, SandboxFailure, SandboxSpec
from miles.agents.sandbox.cgroup import memory_group
from miles.agents.sandbox.disk import folder_bytes, open_inside
from miles.agents.sandbox.limits import FIRST_TO_BE_KILLED, Measured, hard_bytes, hard_processes
from miles.agents.sandbox.outages import is_outage
from miles.agents.sandbox.processes import listed_in
from miles.agents.sandbox.proxy import SERVICE_SCORE, SPARE_SERVICES, is_service
from miles.data.tasks import folder_digest

_HALT_S, _EXIT_S, _ENTRYPOINT_S = 30.0, 5.0, 10.0
_FETCH_AGAIN_S = {SandboxFailure: 600.0, Outage: 10.0}
_STARTED = "miles-entrypoint-has-run"
_CLIENT_SETTINGS = ("HOME", "PATH", "TMPDIR", "XDG_", "DOCKER_", "CONTAINER", "LD_")
_fetching: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
# When each may be tried again, and why it failed.
_failed_fetches: defaultdict[str, deque[tuple[float, SandboxFailure]]] = defaultdict(lambda: deque(maxlen=2))
_takes_limits: dict[str | None, bool] = {}  # By program, as its first container has shown.
# For each command, and not for the container, whose first process must outlive them. `ulimit` counts 512 bytes.
_RESTRAINED = '{{ echo {score} > /proc/self/oom_score_adj; ulimit -f {blocks}; }} 2>&-; exec "$@"'


class Docker(Measured):
    """A sandbox in a container.

    The container lives while its first process has our end of a pipe, so it does not outlive a killed runner.
    """

    programs: tuple[str, ...] = ("docker", "podman")

    def __init__(self, spec: SandboxSpec) -> None:
        super().__init__(spec)
        self._program = next(filter(None, map(shutil.which, self.programs)), None)
        self._relay: relay.Relay | None = None
        self._lifeline: subprocess.Popen[bytes] | None = None
        self._entrypoint: subprocess.Popen[bytes] | None = None
        self._config: dict[str, Any] = {}  # The image's.
        self._is_halted = False
        self._first_process: socket.socket | None = None
        self._volumes: dict[str, int] = {}  # The bytes that each had from the image.
        self._descriptors = contextlib.ExitStack()

    def create(self) -> str:
        image, self._config = self._fetch_image()
        self._relay = relay.Relay(self.spec)
        takes_limits = _takes_limits.get(self._program, True)
        try:
            self._run(image, self._relay, self._cgroup_options() if takes_limits else [])
        except SandboxFailure:  # Without cgroups, some runtimes ignore limits and others refuse them.
            if self._is_halted or self._program in _takes_limits:
                raise
            self._remove_container()
            self._run(image, self._relay, [])
            takes_limits = False
        _takes_limits.setdefault(self._program, takes_limits)
        root, first_process = self._relay.handed
        self._look_inside(root, first_process, list(self._config.get("Volumes") or []))
        return relay.URL

    def launch(self, command: Sequence[str], env: Mapping[str, str], **streams: Any) -> subprocess.Popen[bytes]:
        return self._exec(self._as_images_user(), FIRST_TO_BE_KILLED, command, env, **streams)

    def launch_as(
        self, user: str, command: Sequence[str], env: Mapping[str, str], **streams: Any
    ) -> subprocess.Popen[bytes]:
        options = [f"--user={user}"] if self.spec.several_users else []
        return self._exec(options, FIRST_TO_BE_KILLED, command, env, **streams)

    def start_entrypoint(self, env: Mapping[str, str]) -> None:
        """Waits until it runs the command that it is given. One that is itself the service never does."""
        if not (entrypoint := self._config.get("Entrypoint")):
            return
        options = [*self._as_images_user(), f"--workdir={self._config.get('WorkingDir') or '/'}"]
        command = [*entrypoint, "sh", "-c", f"echo {_STARTED}; sleep infinity"]
        with (log := Path(self.spec.scratch, "entrypoint.log")).open("wb") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self._entrypoint = self._exec(options, SERVICE_SCORE, command, env, **streams)
        deadline = time.monotonic() + _ENTRYPOINT_S
        while self._entrypoint.poll() is None and not self._is_halted and time.monotonic() < deadline:
            if _STARTED in _end_of(log).splitlines():
                return
            time.sleep(0.02)
        if status := self._entrypoint.poll():
            raise SandboxFailure(f"The image's ENTRYPOINT exited with status {status}: {_end_of(log).strip()}")

    def halt(self) -> None:
        """What the entry point has started goes on, since the tests may need it."""
        self._is_halted = True
        if not self._first_process:
            return
        with contextlib.suppress(ConnectionError):  # The container has ended.
            self._first_process.send(SPARE_SERVICES if self._entrypoint else b".")
            self._first_process.recv(1)
        deadline = time.monotonic() + _EXIT_S  # Until they have gone, they would count against the next command.
        while sum(not is_service(each) for each in self.process_folders()) > 1 and time.monotonic() < deadline:
            time.sleep(0.01)

    def remove(self) -> None:
        if self._relay:
            self._relay.close()
            while self._relay.handed:
                os.close(self._relay.handed.pop())
        self._descriptors.close()
        self._remove_container()

    def process_folders(self) -> list[str]:
        return listed_in(f"{self._root}/proc")

    def stored_bytes(self) -> int:
        layer = self._ask("container", "inspect", "--size", "--format", "{{json .SizeRw}}", self.spec.name)
        added = sum(max(folder_bytes(volume) - at_first, 0) for volume, at_first in self._volumes.items())
        return int(json.loads(layer) or 0) + added + folder_bytes(self.spec.scratch)

    def disks(self) -> list[str]:
        return [self._root, self.spec.scratch, *self._volumes]

    def _run(self, image: str, proxy: relay.Relay, limits: Sequence[str]) -> None:
        entry, *arguments = proxy.command
        # Never interrupted: the daemon could finish making the container after we had seen that it was not there.
        self._ask("create", *self._options(proxy), *limits, "--entrypoint", entry, "--", image, *arguments)
        with (log := Path(self.spec.scratch, "container.log")).open("wb") as output:
            start = ["start", "--attach", "--interactive", self.spec.name]
            self._lifeline = self._start(start, stdin=subprocess.PIPE, stdout=output, stderr=output)
        while not proxy.opened.wait(0.05):
            if self._is_halted or self._lifeline.poll() is not None:
                raise SandboxFailure(f"The container did not start: {log.read_text(errors='replace').strip()}")

    def _look_inside(self, root: int, first_process: int, volumes: Sequence[str]) -> None:
        """A descriptor opens the container even to a user who may not enter the runtime's own folders."""
        self._root = f"/proc/self/fd/{root}"
        self._first_process = self._descriptors.enter_context(socket.socket(fileno=os.dup(first_process)))
        self._first_process.settimeout(_HALT_S)
        self.memory_group = memory_group(self._root, hard_bytes(self.spec.max_memory_bytes))
        replaced = [Path(target) for target in [*self.spec.folders, *(target for _, target, _ in self.spec.mounts)]]
        for volume in (volume for volume in volumes if Path(volume) not in replaced):
            with contextlib.suppress(OSError):
                folder = open_inside(root, volume)
                self._descriptors.callback(os.close, folder)
                path = f"/proc/self/fd/{folder}/."
                self._volumes[path] = folder_bytes(path)

    def _remove_container(self) -> None:
        if self._lifeline:
            assert self._lifeline.stdin
            self._lifeline.stdin.close()
        try:
            self._ask("rm", "--force", "--volumes", self.spec.name)
        except SandboxFailure:  # It may have removed itself, or be doing so. The list decides.
            if self._lifeline:
                self._lifeline.wait(_HALT_S)
        finally:
            for client in filter(None, (self._lifeline, self._entrypoint)):
                client.kill()
                client.wait()
        if self._ask("ps", "--all", "--quiet", f"--filter=name={self.spec.name}"):
            raise SandboxFailure(f"The container {self.spec.name} is still listed.")

    def _cgroup_options(self) -> list[str]:
        memory, processes = hard_bytes(self.spec.max_memory_bytes), hard_processes(self.spec.max_processes)
        return [f"--memory={memory}", f"--memory-swap={memory}", f"--pids-limit={processes}"]

    def _options(self, proxy: relay.Relay) -> list[str]:
        spec = self.spec
        options = ["--name", spec.name, "--rm", "--interactive"]
        # The first process must be able to kill those of every user.
        options += ["--user", "0"] if spec.several_users else ["--security-opt", "no-new-privileges"]
        options += ["--log-driver", "none"]  # Any process can write to the first one's output.
        options += [] if spec.network else ["--network", "none"]
        options += ["--workdir", spec.workdir] if spec.workdir else []
        if Path(self._program or "").name == "podman":
            options.append("--http-proxy=false")  # It would pass the host's proxy variables on.
        for folder in spec.folders:
            options += ["--tmpfs", f"{folder}:exec,mode=1777,size={hard_bytes(spec.max_memory_bytes)}"]
        for source, target, writable in [*spec.mounts, *proxy.mounts]:
            fields = ["type=bind", f"source={source}", f"target={target}", *["readonly"] * (not writable)]
            csv.writer(line := io.StringIO(), lineterminator="").writerow(fields)
            options += ["--mount", line.getvalue()]
        return options

    def _fetch_image(self) -> tuple[str, dict[str, Any]]:
        """Its name and its settings."""
        spec = self.spec
        image = spec.image or f"miles-task:{folder_digest(Path(spec.build or ''))[:24]}"
        inspect = ["image", "inspect", "--format", "{{json .Config}}", "--", image]
        with _fetching[image]:  # A group's attempts want the same one at the same time.
            try:
                config = self._ask(*inspect)
            except SandboxFailure:
                self._build_or_pull(image)
                config = self._ask(*inspect)
        return image, json.loads(config) or {}

    def _build_or_pull(self, image: str) -> None:
        """After two failures it is not tried for a while, or each attempt of a group would wait for one more."""
        build, failures = self.spec.build, _failed_fetches[image]
        if len(failures) == failures.maxlen and time.monotonic() < failures[-1][0]:
            raise copy.copy(failures[-1][1])
        try:
            fetch = ["build", "--force-rm", "--tag", image, "--", build] if build else ["pull", "--quiet", "--", image]
            self._ask(*fetch, interruptible=True)
        except SandboxFailure as failure:
            if not self._is_halted:
                failures.append((time.monotonic() + _FETCH_AGAIN_S[type(failure)], copy.copy(failure)))
            raise

    def _as_images_user(self) -> list[str]:
        user = self._config.get("User")
        return [f"--user={user}"] if user and self.spec.several_users else []

    def _exec(
        self, options: Sequence[str], score: int, command: Sequence[str], env: Mapping[str, str], **streams: Any
    ) -> subprocess.Popen[bytes]:
        """Values reach the client in its environment, where `ps` does not show them, unless it reads them itself."""
        hidden = {name: value for name, value in env.items() if not name.startswith(_CLIENT_SETTINGS)}
        variables = [f"--env={name}" if name in hidden else f"--env={name}={value}" for name, value in env.items()]
        script = _RESTRAINED.format(score=score, blocks=hard_bytes(self.spec.max_disk_bytes) // 512)
        arguments = ["exec", "--interactive", *options, *variables, self.spec.name, "sh", "-c", script, "sh", *command]
        return self._start(arguments, env=os.environ | hidden, **streams)

    def _start(self, arguments: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        if not self._program:
            raise SandboxFailure(f"{self.programs[0]} is not installed.")
        # Podman's monitor leaves a file named `oom` in the folder that started a container which ran out of memory.
        folder = self.spec.scratch if arguments[0] in ("start", "exec") else None
        return subprocess.Popen(
            [os.path.abspath(self._program), *arguments], cwd=folder, start_new_session=True, **options
        )

    def _ask(self, *arguments: str, interruptible: bool = False) -> str:
        client = self._start(arguments, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        while True:
            try:
                output, errors = (each.decode(errors="replace").strip() for each in client.communicate(timeout=0.1))
                break
            except subprocess.TimeoutExpired:
                if interruptible and self._is_halted:
                    client.terminate()
        if client.returncode:
            said = (errors or output)[-2000:]
            kind = Outage if is_outage(arguments[0], said) else SandboxFailure
            raise kind(f"`{self._program} {arguments[0]}` failed: {said}")
        return output


def _end_of(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - 2000, 0))
        return file.read(2000).decode(errors="replace")


class Podman(Docker):
    """A container in Podman, even where Docker is installed too."""

    programs = ("podman",)
