"""Going back: a new run that has another's history up to one of its checkpoints, and resumes from there.

The parent is only read. A branch is made once its config.yaml is there, and until then each start makes it again.
"""

import json
import logging
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, fields
from itertools import takewhile
from pathlib import Path
from typing import Any

from miles.config.option import walk
from miles.config.schema import Config, RunConfig
from miles.errors import ConfigError
from miles.files import (
    commit_folder,
    explaining_disk_errors,
    json_lines,
    start_folder,
    stream_records,
    write_parts,
    write_text,
)
from miles.image import IMAGES
from miles.resume.identity import Identity
from miles.rundir.directory import RunDirectory
from miles.rundir.row_scores import SCORES
from miles.rundir.state import read_state
from miles.tracking.scores import BASELINE, CHANGES

log = logging.getLogger(__name__)

_ORIGIN = "branch.json"
_INHERITED_FACTS = ("format", "rosters", *(each.name for each in fields(Identity)))


@dataclass(frozen=True)
class Branch:
    """The run in `directory`, which goes on from `step` of `parent`."""

    parent: RunDirectory
    step: int
    directory: RunDirectory

    @classmethod
    def asked_for(cls, run: RunConfig) -> "Branch | None":
        """Its default folder follows from the request alone, so that the same command finds it again."""
        if not run.branch_from:
            return None
        source = Path(os.path.abspath(os.path.expanduser(run.branch_from)))
        step = re.fullmatch(r"step_(\d+)", source.name)
        if not step or source.parent.name != "checkpoints":
            runs = filter(lambda each: each.exists, map(RunDirectory, (source, *source.parents[:2])))
            raise _no_checkpoint(run.branch_from, next(runs, RunDirectory(source)))
        parent = RunDirectory(source.parent.parent)
        is_named = run.dir and RunDirectory(run.dir).path.resolve() != parent.path.resolve()
        folder = run.dir if run.dir and is_named else f"{parent.path}-from-{int(step[1])}"
        return cls(parent, int(step[1]), RunDirectory(folder))

    @property
    def is_made(self) -> bool:
        return (self.directory.path / _ORIGIN).exists() and self.directory.config.exists()

    @property
    def has_trained(self) -> bool:
        """Whether it has a step of its own."""
        steps = (record["step"] for record in stream_records(self.directory.metrics))
        return self.is_made and (self.directory.last_step > self.step or any(step > self.step for step in steps))

    def check(self) -> None:
        """Once it is made, a branch needs nothing of its parent."""
        directory, origin = self.directory, _read_origin(self.directory)
        holds_another = not self._is(origin) if origin else directory.has_begun or directory.config.exists()
        if holds_another:
            raise ConfigError(f"run.branch_from starts a new run, and {directory.path} holds another. Set run.dir.")
        if not self.is_made and not (self.parent.exists and self.step in self.parent.checkpoint_steps()):
            raise _no_checkpoint(self.parent.checkpoint(self.step), self.parent)

    def recipe(self) -> dict[str, Any]:
        """What overrides apply to: the parent's config, with all that decides what is learned as it was at the step."""
        self.check()
        if self.is_made:
            return self.directory.relocated(_read_origin(self.directory)["recipe"])
        recipe, state = self.parent.saved_recipe(), read_state(self.parent.checkpoint(self.step))
        was_changed = any(each["step"] >= self.step for each in stream_records(self.parent.path / CHANGES))
        if not (was_changed and "facts" in state):
            return recipe
        keys = {key for key, field, _ in walk(Config()) if not field.metadata["may_change"]}
        keys |= {"run.plugin_args", "data.revisions"}
        return recipe | {key: value for key, value in self.parent.relocated(state["config"]).items() if key in keys}

    def make(self) -> None:
        """In a folder that this process owns. `adopt` completes it."""
        self.check()
        if self.is_made:
            return
        parent, directory, step = self.parent, self.directory, self.step
        log.info("Going back to step %d of %s, which stays as it is.", step, parent.path)
        facts, changes = self._inputs_and_changes()
        directory.note()
        origin = {"run": str(parent.path), "step": step, "recipe": self.recipe()}
        write_text(directory.path / _ORIGIN, json.dumps(origin, indent=2, default=str) + "\n")
        directory.note(**facts)
        (directory.path / CHANGES).unlink(missing_ok=True)
        if changes:
            write_text(directory.path / CHANGES, json_lines(changes))
        write_text(directory.metrics, json_lines(self._metrics()))
        entries = takewhile(lambda entry: entry["step"] <= step, stream_records(parent.ledger))
        write_parts(directory.ledger, (json_lines([entry]).encode() for entry in entries))
        with explaining_disk_errors(directory.path):
            for file in [*self._finished_files(), *(parent.path / each["earlier_config"] for each in changes)]:
                if file.exists():
                    _share(file, directory.path / file.relative_to(parent.path))
            if parent.timeline.exists():  # It is written in place, and its writer drops the later steps.
                shutil.copyfile(parent.timeline, directory.timeline)
            staged = start_folder(directory.checkpoint(step))
            shutil.copytree(parent.checkpoint(step), staged, copy_function=_share, dirs_exist_ok=True)
        read_state(staged)  # A parent that still trains may have removed it meanwhile.
        commit_folder(directory.checkpoint(step))

    def _is(self, origin: dict[str, Any]) -> bool:
        """If the project has moved, the parent is known by its name."""
        then, now = Path(origin["run"]), self.parent.path
        is_same_run = then.resolve() == now.resolve() if then.exists() else then.name == now.name
        return is_same_run and origin["step"] == self.step

    def _inputs_and_changes(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """As they were at the step. Where its checkpoint does not say, the parent's later changes hold from there."""
        then = read_state(self.parent.checkpoint(self.step)).get("facts")
        changes = list(stream_records(self.parent.path / CHANGES))
        earlier = [each for each in changes if each["step"] < self.step]
        if not then and changes != earlier:
            log.warning("The run was changed later, and this checkpoint does not know its inputs. Those changes stay.")
        facts = {"settings": self.parent.saved_recipe()} | (then or self.parent.facts)
        return {name: facts[name] for name in _INHERITED_FACTS if name in facts}, earlier if then else changes

    def _metrics(self) -> Iterator[dict[str, Any]]:
        """A baseline at the step itself belongs to what the parent did next."""
        for record in takewhile(lambda record: record["step"] <= self.step, stream_records(self.parent.metrics)):
            is_last = record["step"] == self.step
            yield {key: value for key, value in record.items() if not (is_last and key.startswith(f"{BASELINE}/"))}

    def _finished_files(self) -> Iterator[Path]:
        folder = self.parent.path
        yield from folder.glob("prompts/[!.]*.npz")
        yield from folder.glob(f"{IMAGES}/[!.]*")
        for file in [
            *folder.glob("samples/*.jsonl"),
            *folder.glob("eval/*/*.jsonl"),
            *folder.glob(f"{SCORES}/*/*.jsonl"),
        ]:
            found = re.fullmatch(rf"(step|{BASELINE})_(\d+)", file.stem)
            if found and int(found[2]) <= self.step - (found[1] == BASELINE):
                yield file


def compared_run(run: RunConfig) -> RunDirectory | None:
    """The run that a config goes on with. Until a branch is made, that is its parent."""
    if (branch := Branch.asked_for(run)) and not branch.is_made:
        return branch.parent
    return RunDirectory(run.dir) if run.dir else None


def settled_recipe(run: RunConfig, directory: RunDirectory) -> dict[str, Any]:
    """What `directory` has saved. For a branch of it that is not made yet, that is as it was at the step."""
    branch = Branch.asked_for(run)
    return branch.recipe() if branch and branch.parent.path == directory.path else directory.saved_recipe()


def check_not_half_made(directory: RunDirectory) -> None:
    """A plain resume would lack the overrides of the command that was cut short."""
    if (origin := _read_origin(directory)) and not directory.config.exists():
        source = RunDirectory(origin["run"]).checkpoint(origin["step"])
        raise ConfigError(f"{directory.path} was not fully made. Repeat the command with run.branch_from={source}.")


def _read_origin(directory: RunDirectory) -> dict[str, Any]:
    if not (directory.exists and (path := directory.path / _ORIGIN).exists()):
        return {}
    try:
        origin = json.loads(path.read_bytes())
        return {name: origin[name] for name in ("run", "step", "recipe")}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"{path} is damaged ({error}). Remove it, and resume without run.branch_from.") from None


def _no_checkpoint(source: str | Path, run: RunDirectory) -> ConfigError:
    if not run.exists:
        return ConfigError(f"run.branch_from={source} is not in a run's folder. Name RUN/checkpoints/step_N.")
    if not (steps := run.checkpoint_steps()):
        return ConfigError(f"run.branch_from: {run.path} has no checkpoint to go back to. Start a new run.")
    return ConfigError(
        f"run.branch_from={source} is not a checkpoint. The steps that have one: {', '.join(map(str, steps))}. "
        f"Name one, as in {run.checkpoint(steps[0])}. To have more in future, set checkpoint.keep_every."
    )


def _share(source: str | Path, target: str | Path) -> None:
    """For a file that is only ever replaced whole. A hard link takes no room, and outlives the parent's."""
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    Path(target).unlink(missing_ok=True)
    try:
        os.link(source, target)
    except OSError:  # Another disk, another user's file, or a file system without links.
        shutil.copyfile(source, target)
