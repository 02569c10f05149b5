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
    """With no recipe, a run.dir that holds a run gives its own config as the recipe."""
    problems = Problems()
    if isinstance(recipe, Mapping):
        values: Any = OmegaConf.to_container(recipe) if OmegaConf.is_config(recipe) else recipe
        return Request(load_config(values, overrides, problems), problems, "run")
    if recipe is not None and RunDirectory(os.fspath(recipe)).exists:
        return read_request(None, [f"run.dir={recipe}", *overrides])
    if recipe is None:
        folder = load_config({}, overrides, Problems()).run.dir
        values = RunDirectory(folder).saved_recipe() if folder else {}
        return Request(load_config(values, overrides, problems), problems, "run")
    path = find_recipe(os.fspath(recipe))
    return Request(load_config(read_recipe(path), overrides, problems, path.parent), problems, path.stem)
