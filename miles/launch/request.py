"""The one place where a recipe, overrides and a run's saved config become a config."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from omegaconf import OmegaConf

from miles.config.load import load_config
from miles.config.recipe import find_recipe, read_recipe
from miles.config.schema import Config
from miles.errors import Problems
from miles.resume.branch import Branch, check_not_half_made
from miles.rundir.directory import RunDirectory

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # Before the hub's client is imported, which reads it then.

Recipe = str | os.PathLike[str] | Mapping[str, Any] | None


@dataclasses.dataclass(frozen=True)
class Request:
    """A config, the mistakes found in it so far, and a name for its run."""

    config: Config
    problems: Problems
    name: str


def read_request(recipe: Recipe, overrides: Sequence[str]) -> Request:
    """With no recipe, the run that is gone back to, or else the one in run.dir, gives its own config as the recipe."""
    request = _read(recipe, overrides)
    run = request.config.run
    if branch := Branch.asked_for(run):
        branch.check()
        return dataclasses.replace(request, config=request.config.updated({"run.dir": str(branch.directory.path)}))
    if run.dir:
        check_not_half_made(RunDirectory(run.dir))
    return request


def _read(recipe: Recipe, overrides: Sequence[str]) -> Request:
    problems = Problems()
    if isinstance(recipe, Mapping):
        values: Any = OmegaConf.to_container(recipe) if OmegaConf.is_config(recipe) else recipe
        return Request(load_config(values, overrides, problems), problems, "run")
    if recipe is not None and RunDirectory(os.fspath(recipe)).exists:
        return _read(None, [f"run.dir={recipe}", *overrides])
    if recipe is None:
        run = load_config({}, overrides, Problems()).run
        if branch := Branch.asked_for(run):
            values = branch.recipe()
        else:
            values = RunDirectory(run.dir).saved_recipe() if run.dir else {}
        return Request(load_config(values, overrides, problems), problems, "run")
    path = find_recipe(os.fspath(recipe))
    return Request(load_config(read_recipe(path), overrides, problems, path.parent), problems, path.stem)
