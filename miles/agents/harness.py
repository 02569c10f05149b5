"""What miles knows of an agent program for which it has a preset."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from miles.agents.command import Command, resolve_command
from miles.errors import ConfigError


@dataclass(frozen=True)
class Harness:
    """A preset. Its flags and variables were checked against the version in NAME.version, which setup.sh installs."""

    name: str
    package: str  # On npm.
    program: str  # What a user calls it.
    installed: str  # Its path in miles' own environment.
    arguments: Callable[[list[str], bool], list[str]]  # From the user's, and whether it runs in a sandbox.
    environment: Callable[[str, int, int], dict[str, str]]  # From the model's name, its context and a reply's budget.
    launcher: tuple[str, ...] = ()  # A command that starts it.
    helpers: tuple[str, ...] = ()  # Paths in miles' own environment that it runs or reads.

    @property
    def version(self) -> str:
        return Path(__file__).with_name(f"{self.name}.version").read_text().strip()

    @property
    def path(self) -> Path:
        return Path(sys.prefix, self.installed).resolve()

    def words(self, given: list[str], *, is_confined: bool) -> list[str]:
        """Its bare name is the install in miles' own environment, never one on PATH that holds a user's settings."""
        program, *arguments = [self.program, *given] if not given or given[0].startswith("-") else given
        if program == self.program:
            if not self.path.exists():
                raise ConfigError(
                    f"agent.harness={self.name} needs {self.program} in this environment. Install it with: "
                    f"npm install --global --prefix {sys.prefix} {self.package}@{self.version}"
                )
            program = str(self.path)
        return [program, *self.arguments(arguments, is_confined)]

    def command(self, words: Sequence[str], *, in_image: bool) -> Command:
        command = resolve_command(words, in_image=in_image)
        helpers = [str(Path(sys.prefix, each).resolve()) for each in self.helpers if words[0] == str(self.path)]
        mounts = [*command.mounts, *((each, each, False) for each in helpers)]
        return replace(command, words=[*self.launcher, *command.words], mounts=mounts)
