"""A run's folder, and what it holds."""

import itertools
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from miles.config.load import leaves
from miles.config.paths import found_again
from miles.config.recipe import read_recipe
from miles.config.saving import saved_values
from miles.config.schema import Config
from miles.errors import ConfigError
from miles.files import PARTIAL, remove_partials, write_text
from miles.rundir.lock import locked

FORMAT = 2
# Keys that are about one start. Saved without them, a config that is used as a recipe starts a new run.
NOT_SAVED = {"dir": None, "allow_changes": False, "branch_from": None}
_MARKER, _LOCK = "run.json", ".lock"


def check_format(path: Path, version: object) -> None:
    if version not in range(1, FORMAT + 1):
        raise ConfigError(f"{path} has format {version}, and this miles reads up to format {FORMAT}. Upgrade miles.")


def _read_marker(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = content["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"{path} is not a file that miles wrote, or is damaged ({error}). Name another folder."
        ) from None
    check_format(path, version)
    return dict(content)


class RunDirectory:
    """A run's folder: where each file is, what run.json says of it, and who may write in it."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config, self.logs = self.path / "config.yaml", self.path / "logs"
        self.timeline, self.report = self.path / "timeline.json", self.path / "report.html"
        self.metrics, self.ledger = self.path / "metrics.jsonl", self.path / "ledger.jsonl"
        self.scratch = self.path / f"{PARTIAL}scratch"

    @property
    def exists(self) -> bool:
        return (self.path / _MARKER).exists()

    @property
    def result(self) -> Path:
        """Where a finished run leaves its model, or its adapter."""
        return self.path / ("adapter" if self.facts.get("settings", {}).get("lora.rank") else "hf")

    @property
    def facts(self) -> dict[str, Any]:
        """The fields of the run's `Identity`; `hf_step` and `hf_digest`, of its `result`; and `wandb_id`."""
        return _read_marker(self.path / _MARKER) if self.exists else {"format": FORMAT}

    def note(self, **facts: Any) -> None:
        write_text(self.path / _MARKER, json.dumps(self.facts | facts, indent=2) + "\n")

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step_{step}"

    def export(self, step: int) -> Path:
        """Of the same kind as `result`."""
        return self.path / "exports" / f"step_{step}"

    @property
    def last_step(self) -> int:
        """Of the newest checkpoint, or 0."""
        return max(self.checkpoint_steps(), default=0)

    def checkpoint_steps(self) -> list[int]:
        return self._steps_in("checkpoints")

    def _steps_in(self, folder: str, stem: str = "step") -> list[int]:
        names = (re.fullmatch(rf"{stem}_(\d+)", path.name) for path in self.path.glob(f"{folder}/{stem}_*"))
        return sorted(int(name[1]) for name in names if name)

    @property
    def has_begun(self) -> bool:
        """A run that never got as far as a sample has nothing to be inconsistent with."""
        return bool(self.checkpoint_steps()) or self.metrics.exists()

    def saved_recipe(self) -> dict[str, Any]:
        """By dotted key, and unresolved. Empty if there is none yet."""
        return self.relocated(read_recipe(self.config)) if self.exists and self.config.exists() else {}

    def relocated(self, recipe: dict[str, Any]) -> dict[str, Any]:
        """A recipe that this run has saved, by dotted key, with its files where they are now."""
        return {key: found_again(key, value, self.path) for key, value in leaves(recipe)}

    def set_aside(self, step: int) -> Path:
        """Renames a damaged checkpoint, so that nothing reads or removes it."""
        names = (f"damaged-step_{step}{f'-{number}' * (number > 1)}" for number in itertools.count(1))
        free = next(path for name in names if not (path := self.checkpoint(step).with_name(name)).exists())
        if self.facts.get("hf_step") == step:  # That step may come out otherwise when it is trained again.
            self.note(hf_digest=None)
        return self.checkpoint(step).rename(free)

    def check_usable(self) -> None:
        if self.exists:
            _read_marker(self.path / _MARKER)
        elif self.path.exists():
            found = [self.path] if not self.path.is_dir() else list(self.path.iterdir())
            if others := [path.name for path in found if path.name != _LOCK and not path.name.startswith(PARTIAL)]:
                raise ConfigError(
                    f"run.dir={self.path} holds something other than a run ({others[0]}). Name a new folder."
                )

    def check_can_go_on(self, steps: int) -> None:
        exports = {step: self.export(step) for step in self._steps_in("exports")}
        exports[self.facts.get("hf_step") or 0] = self.result
        last, exported = self.last_step, max(exports)
        if last > steps:
            raise ConfigError(
                f"run.steps={steps}, but the run is already at step {last}. Raise it, or go back with run.branch_from."
            )
        was_damaged = last and any(step >= exported for step in self._steps_in("checkpoints", "damaged-step"))
        if exported > last and not was_damaged:
            raise ConfigError(
                f"run.dir={self.path} reached step {exported}, but that checkpoint is gone, and going on would replace "
                f"its results. Start a new run.dir with model.path={exports[exported]}."
            )

    @contextmanager
    def owned(self) -> Iterator[None]:
        self.check_usable()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            (self.path / _LOCK).open("a").close()
        except OSError as error:
            raise ConfigError(
                f"run.dir={self.path} cannot be written ({error.strerror}). Name another folder."
            ) from None
        with locked(self.path / _LOCK):
            try:
                yield
            finally:
                shutil.rmtree(self.scratch, ignore_errors=True)

    def prepare(self, config: Config, facts: dict[str, Any]) -> None:
        remove_partials(self.path)
        self.note(format=FORMAT, **facts)
        values = saved_values(config)
        values["run"] |= NOT_SAVED
        write_text(self.config, OmegaConf.to_yaml(values))
        self.logs.mkdir(exist_ok=True)
        self.scratch.mkdir()
