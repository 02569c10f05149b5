"""Reads the reward options into the terms of a weighted sum."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from miles.config.inputs import RewardConfig
from miles.errors import ConfigError, Problems
from miles.plugins import check_importable, check_signature, is_async, load_plugin
from miles.rewards.builtin import COMPARISONS

REMOTE, JUDGE = "remote", "judge"
_BUILT_IN = [*COMPARISONS, REMOTE, JUDGE]
# Plug-ins that come with miles, by their short names.
GYM_REWARDS = {name: f"miles.environments.gym.reward:{name}" for name in ("gym", "gym_accuracy")}
_ADVICE = f"Use one of {', '.join([*_BUILT_IN, *GYM_REWARDS])}, or a plug-in such as path/to/file.py:name."


@dataclass(frozen=True)
class Term:
    """One reward function in a weighted sum."""

    key: str  # The config key that named it.
    function: str
    name: str  # What its score is logged as.
    weight: float
    coroutine: Callable[[Any], Any] | None  # An async plug-in, which runs in the driver.

    @property
    def is_plugin(self) -> bool:
        return self.function not in _BUILT_IN

    @property
    def runs_in_worker(self) -> bool:
        return not self.coroutine and self.function not in (REMOTE, JUDGE)


def read_sums(config: RewardConfig) -> dict[str | None, list[Term]]:
    """The terms for each value of the `reward.by` field. Without that option the only key is None."""
    if config.by is None:
        if config.function is None and config.group_function:
            return {None: []}
        return {None: _read_sum("reward.function", config.function)}
    if not isinstance(config.function, Mapping) or not config.function:
        raise ConfigError(
            f"With reward.by={config.by}, reward.function maps that field's values to rewards: {{gsm8k: math, qa: f1}}."
        )
    problems = Problems()
    sums: dict[str | None, list[Term]] = {}
    for value, entries in config.function.items():
        with problems.collect():
            sums[str(value)] = _read_sum(f"reward.function.{value}", entries)
    problems.raise_any()
    return sums


def read_group_term(function: str) -> Term:
    key = "reward.group_function"
    return Term(key, function, "group", 1.0, _load(key, function, "def reward(samples: list[Sample]) -> list[float]"))


def is_http(url: str | None) -> bool:
    try:
        parsed = urlsplit(url or "")
        return parsed.scheme in ("http", "https") and bool(parsed.hostname) and parsed.port != 0
    except ValueError:
        return False


def _read_sum(key: str, entries: Any) -> list[Term]:
    if not entries:
        raise ConfigError(f"{key} is not set. {_ADVICE}")
    if isinstance(entries, str) or not isinstance(entries, Sequence):
        return [_read_term(key, entries)]
    problems, terms = Problems(), []
    for number, entry in enumerate(entries):
        with problems.collect():
            terms.append(_read_term(f"{key}.{number}", entry))
    names = [term.name for term in terms]
    problems.add(*(f'{key} has two terms called "{n}". Give one another `name`.' for n in names if names.count(n) > 1))
    problems.raise_any()
    return terms


def _read_term(key: str, entry: Any) -> Term:
    settings = dict(entry) if isinstance(entry, Mapping) else {"function": entry}
    function, weight, name = settings.pop("function", None), settings.pop("weight", 1.0), settings.pop("name", None)
    if settings or not isinstance(function, str):
        raise ConfigError(
            f"{key}: {entry!r} is not understood. Give a name or {{function: math, weight: 0.5, name: right}}; "
            "to choose a reward for each row, set reward.by."
        )
    if type(weight) not in (int, float) or not math.isfinite(weight):
        raise ConfigError(f"{key}: the weight of {function} is {weight!r}. Give a number.")
    function = GYM_REWARDS.get(function, function)
    if ":" not in function and function not in _BUILT_IN:
        raise ConfigError(f"{key}={function} is not known. {_ADVICE}")
    coroutine = None if function in _BUILT_IN else _load(key, function, "def reward(sample: Sample) -> float")
    return Term(key, function, str(name or function.rpartition(":")[2]), weight, coroutine)


def _load(key: str, function: str, signature: str) -> Callable[[Any], Any] | None:
    """Checks the plug-in, and returns it if it is async."""
    plugin = load_plugin(key, function)
    check_signature(f"{key}={function}", plugin, signature, None)
    if is_async(plugin):
        return plugin
    check_importable(key, function)
    return None
