"""Reads `data.path` and `eval.path` into entries. It opens no file."""

import difflib
import itertools
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from miles.config.entry_keys import DATA_OPTIONS, ENTRY_KEYS, REWARD_SECRETS, server_of, without_secrets
from miles.config.inputs import DataConfig
from miles.errors import ConfigError, Problems

GYM_PREFIX = "gym:"
GYM_ITEM = "gym_item"  # The field by which the reward finds a record's item.
_TERM_KEYS = ("weight", "name")  # Beside `function`, these make a map one term of a sum.


@dataclass(frozen=True)
class Entry:
    """One path to read. Entries with the same `name` are one source.

    `options` and `reward` are the `data.*` and `reward.*` settings that it has in place of the run's.
    `task_options` are what a `gym:` entry calls its `options`.
    """

    path: str
    name: str | None = None
    weight: float | None = None
    rows: slice | None = None
    revision: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    reward: dict[str, Any] = field(default_factory=dict)
    task_options: dict[str, Any] = field(default_factory=dict)
    has_default_reward: bool = False  # Nobody named its reward's function: it is the task's own scorer.

    @property
    def is_gym(self) -> bool:
        return self.path.startswith(GYM_PREFIX)

    def like(self, other: "Entry") -> "Entry":
        """With the other's settings where it has none of its own."""
        is_default = (self if "function" in self.reward else other).has_default_reward
        options, reward = other.options | self.options, other.reward | self.reward
        return replace(self, options=options, reward=reward, has_default_reward=is_default)


def read_entries(key: str, path: Any, set_name: str | None = None, training: Sequence[Entry] = ()) -> list[Entry]:
    """An evaluation set, or an entry of one, takes the settings of the `training` source that has its name."""
    if not path:
        raise ConfigError(f"{key} is not set. Name a prompt file, as in {key}=prompts.jsonl.")
    sources = {each.name: each for each in reversed(training) if each.name}
    entries = _read_list(key, path)
    if set_name in sources or (set_name and all(each.reward and each.reward == entries[0].reward for each in entries)):
        entries = [replace(each, name=each.name or set_name) for each in entries]
    entries = [each.like(sources[each.name]) if each.name in sources else each for each in entries]
    entries = [_completed_task(each, training) if each.is_gym else each for each in entries]
    rewards: dict[str | None, dict[str, Any]] = {}
    for number, each in enumerate(entries):
        if each.reward and not each.name:  # A sample finds its reward by its source's name.
            entries[number] = each = replace(each, name=_free(_stem(each.path), [other.name for other in entries]))
        if rewards.setdefault(each.name, each.reward) != each.reward:
            raise ConfigError(f'{key}: two entries are named "{each.name}", and their rewards differ. Rename one.')
    return entries


def _completed_task(entry: Entry, training: Sequence[Entry]) -> Entry:
    """With the settings that its task is trained with, but for their size, and with its scorer if it has no reward."""
    twins = sorted((each for each in training if each.path == entry.path), key=lambda each: each.name != entry.name)
    if twins:
        inherited = {name: value for name, value in twins[0].task_options.items() if name != "size"}
        entry = replace(entry.like(twins[0]), task_options=inherited | entry.task_options)
    if "function" in entry.reward:
        return entry
    return replace(entry, reward=_reward_settings("gym") | entry.reward, has_default_reward=True)


def data_entries(config: DataConfig) -> list[Entry]:
    return read_entries("data.path", config.path) if config.path else []


def source_names(entries: Iterable[Entry]) -> list[str | None]:
    """None stands for all the entries that have no name."""
    return list(dict.fromkeys(each.name for each in entries))


def named_sets(path: Any) -> dict[str, Any]:
    """What `eval.path` says of each set. In a list, the entries that have no name are the set `eval`."""
    if isinstance(path, Mapping) and "path" not in path:
        return {str(name): entry for name, entry in path.items()}
    listed: dict[str, list[Any]] = {}
    for entry in _listed(path) if path else []:
        name = entry.get("name") if isinstance(entry, Mapping) else None
        listed.setdefault("eval" if name is None else str(name), []).append(entry)
    return {name: entries[0] if len(entries) == 1 else entries for name, entries in listed.items()}


def held_out_sets(taken: Collection[str], sources: Iterable[str | None]) -> dict[str, str | None]:
    """The source of each held-out set, by the set's name. `taken` are the names in `eval.path`."""
    sets: dict[str, str | None] = {}
    for source in sources:
        first, second = (source, f"{source}-holdout") if source else ("eval", "holdout")
        used = [*taken, *sets]
        sets[_free(second, used) if first in used else first] = source
    return sets


def entry_title(key: str, name: str | None) -> str:
    return f"{key} ({name})" if name else key


def _listed(path: Any) -> list[Any]:
    return list(path) if isinstance(path, Sequence) and not isinstance(path, str) else [path]


def _read_list(key: str, path: Any) -> list[Entry]:
    problems, entries = Problems(), []
    for entry in _listed(path):
        with problems.collect():
            entries += _read_entry(key, entry)
    problems.raise_any()
    return entries


def _read_entry(key: str, entry: Any) -> list[Entry]:
    """Several, if its path is a list."""
    if isinstance(entry, Entry):
        return [entry]
    settings = dict(entry) if isinstance(entry, Mapping) else {"path": entry}
    path = settings.get("path")
    if not path or not isinstance(path, str | Path | list | Mapping):
        raise ConfigError(
            f"{key}: {without_secrets(entry)!r} is not understood. Give a path, or {{path: a.jsonl, weight: 2}}."
        )
    if isinstance(path, str | Path):
        return [_entry(key, str(path), settings)]
    outer, inner = _entry(key, "a list of paths", settings), _read_list(key, path)
    if outer.weight:
        raise ConfigError(f"{key}: a list of paths cannot have one weight. Give each its own, or use a glob.")
    return [
        replace(
            each.like(outer),
            name=each.name or outer.name,
            rows=each.rows or outer.rows,
            revision=each.revision or outer.revision,
            task_options=outer.task_options | each.task_options,
        )
        for each in inner
    ]


def _entry(key: str, path: str, settings: dict[str, Any]) -> Entry:
    name, weight, rows, revision = map(settings.get, ("name", "weight", "rows", "revision"))
    for unknown in (each for each in settings if each not in ENTRY_KEYS):
        close = difflib.get_close_matches(str(unknown), ENTRY_KEYS, 1, 0.8)
        hint = f"Did you mean {close[0]}?" if close else f"An entry takes: {', '.join(ENTRY_KEYS)}."
        raise ConfigError(f"{key}: the entry for {path} has {unknown}, which is not understood. {hint}")
    if name is not None and not (type(name) in (str, int) and re.fullmatch(r"\w[\w.-]*", str(name))):
        raise ConfigError(f'{key}: "{name}" cannot name a source. Use letters, digits, ".", "-" and "_".')
    if weight is not None and (type(weight) not in (int, float) or not 0 < weight < math.inf):
        raise ConfigError(f"{key}: the weight of {path} is {weight!r}. Give a number above 0.")
    is_pair = isinstance(rows, list) and len(rows) == 2 and all(end is None or type(end) is int for end in rows)
    if rows is not None and not is_pair:
        raise ConfigError(
            f"{key}: the rows of {path} are {rows!r}. Give a start and a stop, as in [0, 100] or [-5, null]."
        )
    if revision is not None and type(revision) is not str:
        raise ConfigError(f"{key}: the revision of {path} is {revision!r}. Give a branch, tag or commit, in quotes.")
    task_options = {} if settings.get("options") is None else settings["options"]
    if not isinstance(task_options, Mapping):
        raise ConfigError(f"{key}: the options of {path} are {task_options!r}. Give a map, as in {{size: 200}}.")
    options = {each: settings[each] for each in DATA_OPTIONS if each in settings}
    if "prompt_key" in options:  # Or the run's template would replace it.
        options.setdefault("prompt_template", None)
    reward = _reward_settings(settings.get("reward"))
    own_name = None if name is None else str(name)
    return Entry(path, own_name, weight, slice(*rows) if rows else None, revision, options, reward, dict(task_options))


def _reward_settings(reward: Any) -> dict[str, Any]:
    """By their names under `reward`. None stands where the run's setting must not carry over."""
    if reward is None:
        return {}
    settings = dict(reward) if isinstance(reward, Mapping) else {"function": reward}
    if "function" in settings:
        if term := {name: settings.pop(name) for name in _TERM_KEYS if name in settings}:
            settings["function"] = {"function": settings["function"], **term}
        settings = {"by": None, "group_function": None} | settings
    # The run's secrets are for the run's servers.
    return {secret: None for secret in REWARD_SECRETS if server_of(secret) in settings} | settings


def _stem(path: str) -> str:
    """`maths` for `data/maths.jsonl`, `maths/*.jsonl`, `hf:org/maths:main@train` and `gym:maths`."""
    path = re.split("[:@]", path[3:])[0] if path.startswith("hf:") else path.removeprefix(GYM_PREFIX)
    stems = (re.sub(r"[^\w-]+", "-", part.partition(".")[0]).strip("-") for part in reversed(path.split("/")))
    return next(filter(None, stems), "source")


def _free(name: str, taken: Collection[str | None]) -> str:
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    return next(each for each in names if each not in taken)
