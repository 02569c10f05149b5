"""A run's folder: what it holds, and whether a config may go on in it."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from miles.config.load import load_config, saved_values
from miles.config.option import walk
from miles.config.recipe import read_recipe
from miles.config.schema import Config
from miles.errors import ConfigError, Problems
from miles.files import PARTIAL, remove_partials, write_text
from miles.run.lock import locked

FORMAT = 1
CHECKPOINT_STATE = "state.json"
_MARKER, _LOCK = "run.json", ".lock"
_COMPARED_BY_CONTENT = {"data.path"}


def read_versioned(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = content["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(
            f"{path} is not a file that miles wrote, or is damaged ({error}). Name another folder."
        ) from None
    if version != FORMAT:
        raise ConfigError(f"{path} has format {version}, and this miles reads format {FORMAT}. Upgrade miles.")
    return dict(content)


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config, self.logs, self.hf = self.path / "config.yaml", self.path / "logs", self.path / "hf"
        self.timeline, self.report = self.path / "timeline.json", self.path / "report.html"
        self.scratch = self.path / f"{PARTIAL}scratch"

    @property
    def exists(self) -> bool:
        return (self.path / _MARKER).exists()

    @property
    def facts(self) -> dict[str, Any]:
        """`digests` of the inputs, `hf_step`: the step whose model is in hf/, and `wandb_id`."""
        return read_versioned(self.path / _MARKER) if self.exists else {"format": FORMAT}

    def note(self, **facts: Any) -> None:
        write_text(self.path / _MARKER, json.dumps(self.facts | facts, indent=2) + "\n")

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step_{step}"

    @property
    def last_step(self) -> int:
        """Of the newest checkpoint, or 0."""
        return max(self.checkpoint_steps(), default=0)

    def checkpoint_steps(self) -> list[int]:
        names = (re.fullmatch(r"step_(\d+)", path.name) for path in self.path.glob("checkpoints/step_*"))
        return sorted(int(name[1]) for name in names if name)

    def saved_config(self) -> Config:
        problems = Problems()
        config = load_config(read_recipe(self.config), [], problems)
        problems.raise_any()
        return config

    def check_usable(self) -> None:
        if self.exists:
            read_versioned(self.path / _MARKER)
        elif self.path.exists():
            found = [self.path] if not self.path.is_dir() else list(self.path.iterdir())
            if others := [path.name for path in found if path.name != _LOCK and not path.name.startswith(PARTIAL)]:
                raise ConfigError(
                    f"run.dir={self.path} holds something other than a run ({others[0]}). Name a new folder."
                )

    def check_unchanged(self, config: Config, digests: dict[str, str]) -> None:
        """A run that never got as far as a sample has nothing to be inconsistent with."""
        has_begun = self.checkpoint_steps() or (self.path / "metrics.jsonl").exists()
        if not has_begun or config.run.allow_changes:
            return
        before = {key: value for key, _, value in walk(self.saved_config())}
        changes = {
            key: f"  {key}: {before[key]} -> {value}"
            for key, field, value in walk(config)
            if value != before[key] and not field.metadata["may_change"] and key not in _COMPARED_BY_CONTENT
        }
        for key, digest in self.facts.get("digests", {}).items():
            if digests.get(key, digest) != digest:
                changes.setdefault(key, f"  {key}: its contents have changed")
        if changes:
            fix = "Undo that, name a new run.dir, or resume anyway with run.allow_changes=true."
            raise ConfigError(
                "\n".join([f"run.dir={self.path} was started with other settings:", *changes.values(), fix])
            )

    def check_can_go_on(self, steps: int) -> None:
        last, exported = self.last_step, self.facts.get("hf_step") or 0
        if last > steps:
            raise ConfigError(
                f"run.steps={steps}, but the run is already at step {last}. Raise it, or use run.fork_from."
            )
        if exported > last:
            raise ConfigError(
                f"run.dir={self.path} reached step {exported}, but that checkpoint is gone, and going on would replace "
                f"its results. Start a new run.dir with model.path={self.hf}."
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

    def prepare(self, config: Config, digests: dict[str, str]) -> None:
        remove_partials(self.path)
        self.note(digests=digests)
        values = saved_values(config)
        values["run"] |= {"dir": None, "allow_changes": False}  # Used as a recipe, the file starts a new run.
        write_text(self.config, OmegaConf.to_yaml(escaped(values)))
        self.logs.mkdir(exist_ok=True)
        self.scratch.mkdir()


def escaped(value: Any) -> Any:
    """Resolved text that looks like an interpolation must read back as text."""
    if isinstance(value, dict):
        return {name: escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
