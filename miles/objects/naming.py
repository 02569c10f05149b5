"""Finds the objects in a config from Python, and puts names in their place."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from omegaconf import OmegaConf

from miles.config.load import Assignment, leaves
from miles.errors import ConfigError, Problems
from miles.objects.functions import named_function
from miles.objects.rows import is_a, is_rows, named_rows
from miles.rollout.hooks import RolloutHooks

_DATA, _EVAL = "data.path", "eval.path"
# Any other key would take a function's name for text, as a prompt's template would.
_PLUGIN_KEYS = {"function", "group_function", "reward", "generate", "tools", "filter", "hooks", "sandbox"}
_PLUGIN_KEYS |= {"advantage", "loss", "importance", "observe", "act"}


@contextmanager
def with_names(recipe: Any, overrides: Sequence[str] | Mapping[str, Any]) -> Iterator[tuple[Any, list[str]]]:
    """A recipe and overrides that hold only plain values. Maps come back with dotted keys."""
    if isinstance(overrides, str):
        raise ConfigError("The overrides are one string. Give a list, as in ['run.steps=5'], or a dict.")
    with ExitStack() as stack:
        namer = _Namer(stack)
        if isinstance(recipe, Mapping):
            recipe = namer.config(recipe)
        if isinstance(overrides, Mapping):
            overrides = as_overrides(namer.config(overrides))
        namer.problems.raise_any()
        yield recipe, list(overrides)


def as_overrides(values: Mapping[str, Any]) -> list[str]:
    overrides: list[str] = []
    for key, value in leaves(values):
        overrides.append(override := Assignment(f"{key}={value}"))
        override.value = value
    return overrides


class _Namer:
    """Names objects for as long as `stack` is open."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack, self.problems = stack, Problems()

    def config(self, values: Any) -> dict[str, Any]:
        plain: Any = OmegaConf.to_container(values) if OmegaConf.is_config(values) else values
        named = {}
        for key, value in leaves(plain):
            with self.problems.collect():
                named[key] = self._data(key, value) if _takes_data(key) else self._value(key, value)
        return named

    def _data(self, key: str, value: Any) -> Any:
        """Where a path may stand. An entry's other keys hold no rows, though a list of rewards looks like some."""
        if is_rows(value):
            return named_rows(key, value)
        if isinstance(value, list | tuple):
            return [self._data(f"{key}.{number}", each) for number, each in enumerate(value)]
        if isinstance(value, dict) and "path" in value:
            own = {name: self._value(f"{key}.{name}", each) for name, each in value.items() if name != "path"}
            return {"path": self._data(f"{key}.path", value["path"])} | own
        if isinstance(value, dict) and key == _EVAL:
            return {name: self._data(f"{key}.{name}", each) for name, each in value.items()}
        if is_a(value, "datasets", "DatasetDict"):
            raise ConfigError(f"{key} has several splits: {', '.join(value)}. Give one, as in data['train'].")
        if isinstance(value, Iterator) or is_a(value, "datasets", "IterableDataset"):
            raise ConfigError(f"{key} is a stream, and miles reads all rows first. Give list(rows).")
        return self._value(key, value)

    def _value(self, key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._value(f"{key}.{name}", each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return [self._value(f"{key}.{number}", each) for number, each in enumerate(value)]
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, RolloutHooks):
            raise ConfigError(f"{key} is an instance. Give its class, {type(value).__name__}, and miles makes one.")
        if not callable(value):
            return value
        section, *names = key.split(".")
        if section == "run" or _PLUGIN_KEYS.isdisjoint(names):
            raise ConfigError(f"{key} takes no function. Give it a value: only a plug-in can be a function.")
        return self._stack.enter_context(named_function(key, value))


def _takes_data(key: str) -> bool:
    """A dotted key may reach into an entry, or name an evaluation set."""
    outer, _, last = key.rpartition(".")
    is_inside = key.startswith((f"{_DATA}.", f"{_EVAL}."))
    return key in (_DATA, _EVAL) or outer == _EVAL or (is_inside and last == "path")
