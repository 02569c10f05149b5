"""A sandbox in Docker or Podman, through their common command line."""

import csv
import io
import os
import shutil
import subprocess
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from miles.agents import relay
from miles.agents.sandbox import Sandbox, SandboxFailure, SandboxSpec
from miles.data.tasks import folder_digest

_HALT_S = 30.0
_CLIENT_SETTINGS = ("HOME", "PATH", "TMPDIR", "XDG_", "DOCKER_", "CONTAINER", "LD_")
_fetching: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


class Docker(Sandbox):
    """The container lives while its first process has our end of a pipe, so it does not outlive a killed runner."""

    programs: tuple[str, ...] = ("docker", "podman")

    def __init__(self, spec: SandboxSpec) -> None:
        super().__init__(spec)
        self._program = next(filter(None, map(shutil.which, self.programs)), None)
        self._relay: relay.Relay | None = None
        self._lifeline: subprocess.Popen[bytes] | None = None
        self._is_halted = False

    def create(self) -> str:
        image = self._fetch_image()
        self._relay = relay.Relay(self.spec)
        entry, *arguments = self._relay.command
        # Never interrupted: the daemon could finish making the container after we had seen that it was not there.
        self._ask("create", *self._options(self._relay), "--entrypoint", entry, "--", image, *arguments)
        with (log := Path(self.spec.scratch, "container.log")).open("wb") as output:
            start = ["start", "--attach", "--interactive", self.spec.name]
            self._lifeline = self._start(start, stdin=subprocess.PIPE, stdout=output, stderr=output)
        while not self._relay.opened.wait(0.05):
            if self._is_halted or self._lifeline.poll() is not None:
                raise SandboxFailure(f"The container did not start: {log.read_text(errors='replace').strip()}")
        return relay.URL

    def launch(self, command: Sequence[str], env: Mapping[str, str], **streams: Any) -> subprocess.Popen[bytes]:
        """Values reach the client in its environment, where `ps` does not show them, unless it reads them itself."""
        hidden = {name: value for name, value in env.items() if not name.startswith(_CLIENT_SETTINGS)}
        options = [f"--env={name}" if name in hidden else f"--env={name}={value}" for name, value in env.items()]
        return self._start(
            ["exec", "--interactive", *options, self.spec.name, *command], env=os.environ | hidden, **streams
        )

    def halt(self) -> None:
        self._is_halted = True
        if self._relay and self._relay.opened.is_set():
            killing = self.launch(["sh", "-c", "kill -9 -1"], {}, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            try:
                killing.wait(_HALT_S)
            finally:
                killing.kill()

    def remove(self) -> None:
        if self._relay:
            self._relay.close()
        if self._lifeline:
            assert self._lifeline.stdin
            self._lifeline.stdin.close()
        try:
            self._ask("rm", "--force", "--volumes", self.spec.name)
        except SandboxFailure:  # It may have removed itself, or be doing so. The list decides.
            if self._lifeline:
                self._lifeline.wait(_HALT_S)
        finally:
            if self._lifeline:
                self._lifeline.kill()
                self._lifeline.wait()
        if self._ask("ps", "--all", "--quiet", f"--filter=name={self.spec.name}"):
            raise SandboxFailure(f"The container {self.spec.name} is still listed.")

    def _options(self, door: relay.Relay) -> list[str]:
        spec = self.spec
        options = ["--name", spec.name, "--rm", "--interactive", "--security-opt", "no-new-privileges"]
        options += [] if spec.network else ["--network", "none"]
        options += ["--workdir", spec.workdir] if spec.workdir else []
        if Path(self._program or "").name == "podman":
            options.append("--http-proxy=false")  # It would pass the host's proxy variables on.
        for folder in spec.folders:
            options += ["--tmpfs", f"{folder}:exec,mode=1777"]
        for source, target, writable in [*spec.mounts, *door.mounts]:
            fields = ["type=bind", f"source={source}", f"target={target}", *["readonly"] * (not writable)]
            csv.writer(line := io.StringIO(), lineterminator="").writerow(fields)
            options += ["--mount", line.getvalue()]
        return options

    def _fetch_image(self) -> str:
        spec = self.spec
        image = spec.image or f"miles-task:{folder_digest(Path(spec.build or ''))[:24]}"
        with _fetching[image]:  # A group's attempts want the same one at the same time.
            try:
                self._ask("image", "inspect", "--", image)
            except SandboxFailure:
                fetch = ["build", "--tag", image, "--", spec.build] if spec.build else ["pull", "--quiet", "--", image]
                self._ask(*fetch, interruptible=True)
        return image

    def _start(self, arguments: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        if not self._program:
            raise SandboxFailure(f"{self.programs[0]} is not installed.")
        return subprocess.Popen([self._program, *arguments], start_new_session=True, **options)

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
            raise SandboxFailure(f"`{self._program} {arguments[0]}` failed: {(errors or output)[-2000:]}")
        return output


class Podman(Docker):
    programs = ("podman",)
