"""What a runner needs from a sandbox. `agent.sandbox` may name a subclass."""

import abc
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from miles.config.agent import AgentConfig

GIB = 2**30
_DEFAULTS = AgentConfig()

Mount = tuple[str, str, bool]  # Source, target, and whether it is writable.


class SandboxFailure(Exception):
    """A sandbox's own trouble, in words that are enough without a traceback."""


class Outage(SandboxFailure):
    """A failure that says nothing about the task: of a registry, the network, the runtime, the node or its runner."""


@dataclass(frozen=True, kw_only=True)
class SandboxSpec:
    """What a sandbox is to be. It is plain data, so that another process can remove the sandbox too."""

    name: str  # Unique, and fit to name a container.
    scratch: str  # An empty folder on the runner's host, deleted after `remove`.
    gateway: str  # Its URL from the runner's host.
    network: bool = False
    image: str | None = None
    build: str | None = None  # In place of an image, a folder with a Dockerfile.
    workdir: str | None = None
    mounts: list[Mount] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)  # To be empty and writable.
    max_memory_bytes: int = int(_DEFAULTS.max_memory_gib * GIB)
    max_processes: int = _DEFAULTS.max_processes  # Each thread counts.
    max_disk_bytes: int = int(_DEFAULTS.max_disk_gib * GIB)
    several_users: bool = False  # As for a task: commands may run as root or as any user, and `sudo` works.


class Sandbox(abc.ABC):
    """One attempt's sandbox. Its methods may block: each attempt has a thread."""

    def __init__(self, spec: SandboxSpec) -> None:
        self.spec = spec

    @abc.abstractmethod
    def create(self) -> str:
        """Makes the sandbox, and returns the gateway's URL as it is seen from inside."""

    @abc.abstractmethod
    def launch(self, command: Sequence[str], env: Mapping[str, str], **streams: Any) -> subprocess.Popen[bytes]:
        """Starts a command inside. `streams` are Popen's stdin, stdout and stderr. Files last between commands."""

    def launch_as(
        self, user: str, command: Sequence[str], env: Mapping[str, str], **streams: Any
    ) -> subprocess.Popen[bytes]:
        """`launch` as a user of the image, by name or number. Without it, tasks that name a user are left out."""
        return self.launch(command, env, **streams)

    def start_entrypoint(self, env: Mapping[str, str]) -> None:  # noqa: B027
        """After `create`, starts a task's ENTRYPOINT with these variables, unless `create` has started it."""

    def halt(self) -> None:  # noqa: B027
        """Ends what runs inside, and keeps the files. It is called from another thread, during `create` too."""

    @abc.abstractmethod
    def remove(self) -> None:
        """Raises unless the sandbox is known to be gone. It may be called again, or without `create`."""
