"""Sandboxes that are processes of the runner's host: bubblewrap, and none at all."""

import contextlib
import json
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import psutil

from miles.agents.sandbox import relay
from miles.agents.sandbox.base import SandboxFailure
from miles.agents.sandbox.disk import folder_bytes
from miles.agents.sandbox.limits import FIRST_TO_BE_KILLED, Measured, hard_bytes, hard_processes
from miles.agents.sandbox.processes import descendants, listed_in, start_time
from miles.cluster import guard
from miles.cluster.processes import identify, living

SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
_SETTINGS = ("alternatives", "ld.so.cache", "localtime", "os-release", "ssl/certs", "pki/tls/certs", "pki/ca-trust")
_NETWORK_SETTINGS = ("hosts", "resolv.conf", "nsswitch.conf")
_HOME, _WORKDIR = "/home/agent", "/workspace"
_OWN_SETTINGS = {
    "passwd": f"agent:x:1000:1000::{_HOME}:/bin/bash\n",
    "group": "agent:x:1000:\n",
    "hosts": "127.0.0.1 localhost sandbox\n",
}
_EXIT_S = 30.0


class _Local(Measured):
    """A sandbox made of the host's own processes.

    Each command has one process whose end takes all the others with it. A file names those, for `remove`.
    """

    ending: signal.Signals
    _keeper = 0, ""  # That of the latest command: its id, and when it started.

    def halt(self) -> None:
        for process in self._keepers():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(self.ending)

    def remove(self) -> None:
        self._end_all()

    def stored_bytes(self) -> int:
        return folder_bytes(self.spec.scratch)

    def _restrain(self, pid: int) -> None:
        """Sets the kernel's limits on a keeper, for its command to inherit."""
        self._keeper = pid, start_time(pid)
        _lower_limit(pid, resource.RLIMIT_FSIZE, hard_bytes(self.spec.max_disk_bytes))
        with contextlib.suppress(OSError):
            Path(f"/proc/{pid}/oom_score_adj").write_text(str(FIRST_TO_BE_KILLED))

    def _keeper_now(self) -> int | None:
        """Once it has ended, its id may be another's."""
        pid, started = self._keeper
        return pid if started and start_time(pid) == started else None

    def _end_all(self) -> None:
        self.halt()
        deadline = time.monotonic() + _EXIT_S
        while left := list(self._keepers()):
            if time.monotonic() > deadline:
                raise SandboxFailure(f"Process {left[0].pid} is still running.")
            time.sleep(0.005)

    def _note(self, pid: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess), Path(self.spec.scratch, "processes").open("a") as file:
            file.write("{} {}\n".format(*identify(psutil.Process(pid))))

    def _keepers(self) -> Iterator[psutil.Process]:
        notes = Path(self.spec.scratch, "processes")
        lines = notes.read_text().splitlines() if notes.exists() else []
        for process in living((int(pid), float(started)) for pid, started in map(str.split, lines)):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE:
                    yield process

    def _folder(self, inside: str) -> str:
        """None lies in another, where the agent could swap it for a link."""
        path = Path(self.spec.scratch, quote(inside, safe=""))
        path.mkdir(exist_ok=True)
        return str(path)


def _lower_limit(pid: int, kind: int, limit: int) -> None:
    with contextlib.suppress(OSError):  # It has ended, or bwrap is setuid.
        soft, hard = (limit if old < 0 else min(old, limit) for old in resource.prlimit(pid, kind))
        resource.prlimit(pid, kind, (soft, hard))


def _counts_processes_by_namespace() -> bool:
    """Before Linux 5.14, RLIMIT_NPROC counts all of the user's processes, those of the trainer too."""
    return [int(number) for number in re.findall(r"\d+", os.uname().release)[:2]] >= [5, 14]


class Unconfined(_Local):
    """A sandbox that hides nothing: a fresh home and working folder, and the guard to end what is left."""

    ending = signal.SIGTERM

    def create(self) -> str:
        return self.spec.gateway

    def launch(self, command: Sequence[str], env: Mapping[str, str], **streams: Any) -> subprocess.Popen[bytes]:
        temporary = self._folder("/tmp")
        process = subprocess.Popen(
            [sys.executable, "-P", guard.__file__, str(os.getpid()), temporary, *command],
            env={"HOME": self._folder(_HOME), "TMPDIR": temporary, **env},
            cwd=self._folder(_WORKDIR),
            start_new_session=True,
            **streams,
        )
        self._restrain(process.pid)
        self._note(process.pid)
        return process

    def process_folders(self) -> list[str]:
        return descendants(pid) if (pid := self._keeper_now()) else []


class Bubblewrap(_Local):
    """A sandbox that sees only the host's programs, read-only. Each command has namespaces of its own."""

    ending = signal.SIGKILL
    _relay: relay.Relay | None = None

    def create(self) -> str:
        if not (program := shutil.which("bwrap")):
            raise SandboxFailure("bwrap is not installed.")
        self._options = [program, *self._isolation(), *self._files()]
        if self.spec.network:
            return self.spec.gateway
        self._relay = relay.Relay(self.spec)
        return relay.URL

    def launch(self, command: Sequence[str], env: Mapping[str, str], **streams: Any) -> subprocess.Popen[bytes]:
        self._end_all()
        self._repair()
        options = self._options
        if self._relay and relay.URL in env.values():  # The agent, and not what prepares or tests its work.
            options, command = [*options, *_binds(self._relay.mounts)], [*self._relay.command, *command]
        (reading, writing), (blocked, release) = os.pipe(), os.pipe()
        options = [*options, "--remount-ro", "/", "--info-fd", str(writing), "--block-fd", str(blocked)]
        with open(reading, "rb") as info, open(release, "wb"):  # The command starts once this is closed.
            with open(writing, "wb"), open(blocked, "rb"):
                process = subprocess.Popen(
                    [*options, "--", *command],
                    env={"HOME": _HOME, **env},
                    pass_fds=[writing, blocked],
                    start_new_session=True,
                    **streams,
                )
            if facts := info.read():
                self._note(pid := json.loads(facts)["child-pid"])
                self._restrain(pid)
        return process

    def process_folders(self) -> list[str]:
        return listed_in(f"/proc/{pid}/root/proc") if (pid := self._keeper_now()) else []

    def remove(self) -> None:
        if self._relay:
            self._relay.close()
        super().remove()

    def _restrain(self, pid: int) -> None:
        super()._restrain(pid)
        if _counts_processes_by_namespace():
            _lower_limit(pid, resource.RLIMIT_NPROC, hard_processes(self.spec.max_processes))

    def _isolation(self) -> list[str]:
        return [
            *("--unshare-all", "--unshare-user", *["--share-net"] * self.spec.network),
            *("--uid", "1000", "--gid", "1000", "--cap-drop", "ALL", "--hostname", "sandbox"),
            *("--die-with-parent", "--new-session", "--proc", "/proc", "--dev", "/dev"),
        ]

    def _files(self) -> list[str]:
        spec, options = self.spec, []
        for path in SYSTEM:
            options += ["--symlink", os.readlink(path), path] if os.path.islink(path) else ["--ro-bind-try", path, path]
        for name, text in _OWN_SETTINGS.items():
            Path(spec.scratch, name).write_text(text)
            options += ["--ro-bind", f"{spec.scratch}/{name}", f"/etc/{name}"]
        for name in _SETTINGS + _NETWORK_SETTINGS * spec.network:
            options += ["--ro-bind-try", f"/etc/{name}", f"/etc/{name}"]
        workdir = spec.workdir or _WORKDIR
        self._own = [(self._folder(path), path, True) for path in sorted({"/tmp", _HOME, workdir, *spec.folders})]
        return [*options, *_binds([*self._own, *spec.mounts]), "--chdir", workdir]

    def _repair(self) -> None:
        """An earlier command may have locked a folder, or left a link that bubblewrap would follow as it mounts."""
        for source, folder, _ in self._own:
            os.chmod(source, 0o755)
            for target in (Path(mount[1]) for mount in [*self._own, *self.spec.mounts]):
                path = Path(source)
                for name in target.relative_to(folder).parts if target.is_relative_to(folder) else ():
                    if (path := path / name).is_symlink():
                        path.unlink()
                    elif path.is_dir():
                        path.chmod(0o755)


def _binds(mounts: Sequence[tuple[str, str, bool]]) -> list[str]:
    """A folder before what is inside it, which it would hide."""
    ordered = sorted(mounts, key=lambda mount: len(Path(mount[1]).parts))
    return [word for *paths, writable in ordered for word in ("--bind" if writable else "--ro-bind", *paths)]
