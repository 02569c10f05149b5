"""The errors that end a run. Each carries the exit status that the command line gives it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class MilesError(Exception):
    """A failure whose message says all that the user needs."""

    exit_status = 1


class ConfigError(MilesError):
    """Bad config or input. Each problem names its cause and its fix."""

    exit_status = 2

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class DamagedCheckpoint(ConfigError):
    """A checkpoint is not as it was written."""

    @classmethod
    def at(cls, file: Path, cause: object) -> "DamagedCheckpoint":
        return cls(f"The checkpoint is damaged: {file} {cause}.")


class Interrupted(MilesError):
    """The run stopped on a signal, and can be resumed."""

    exit_status = 75


class BracketError(MilesError):
    """The trainer was used while it did not hold its devices."""


class WorkerError(MilesError):
    """Code in a worker raised. The message holds the worker's own traceback."""


class WorkerUnreachable(MilesError):
    """A worker died, or did not answer before its deadline."""


class Problems:
    """The config errors found so far, so that the user sees all of them at once."""

    def __init__(self) -> None:
        self._found: list[str] = []

    def __bool__(self) -> bool:
        return bool(self._found)

    def __iter__(self) -> Iterator[str]:
        return iter(self._found)

    def add(self, *problems: str) -> None:
        self._found += problems

    @contextmanager
    def collect(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            self.add(*error.problems)

    def raise_any(self) -> None:
        if self._found:
            raise ConfigError(*dict.fromkeys(self._found))
