"""The run's `data` and `reward` sections, with what an entry sets in their place."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import Field, replace
from typing import Any, TypeVar

from miles.config.entries import Entry, entry_title
from miles.config.entry_keys import ENTRY_LISTS, REWARD_SECRETS, reward_maps
from miles.config.inputs import DataConfig, RewardConfig
from miles.config.load import load_config
from miles.config.option import walk
from miles.config.saving import escaped
from miles.config.schema import Config
from miles.errors import ConfigError, Problems

Section = TypeVar("Section", DataConfig, RewardConfig)

_TYPED_PASSWORD = re.compile(r"\w+://[^/]*[^/}:]:?@")


def own_data(entry: Entry, config: DataConfig) -> DataConfig:
    return _overridden("data", config, entry.options)


def own_reward(entry: Entry, config: RewardConfig) -> RewardConfig:
    return _overridden("reward", config, entry.reward)


def typed_secrets(config: Config) -> Iterator[str]:
    """An entry is saved with the run, so a secret in one must come from the environment."""
    references = {str(each.value): each.text for each in config.references.values()}
    for key, entries in zip(ENTRY_LISTS, (config.data.path, config.eval.path), strict=True):
        for name, value in (item for settings in reward_maps(entries) for item in settings.items()):
            if name in REWARD_SECRETS and value and str(value) not in references:
                yield f"{key}: reward.{name} cannot be typed in an entry. Export it, and write ${{oc.env:NAME}}."
            elif _TYPED_PASSWORD.match(references.get(str(value), str(value))):
                yield f"{key}: reward.{name} holds a password, which would be saved. Write it as ${{oc.env:NAME}}."


@contextmanager
def naming(key: str, entry: Entry) -> Iterator[None]:
    """Says which entry a mistake is in, if the entry has settings of its own."""
    try:
        yield
    except ConfigError as error:
        if not (entry.options or entry.reward):
            raise
        title = entry_title(key, entry.name or entry.path)
        raise ConfigError(*(f"In {title}: {problem}" for problem in error.problems)) from None


def _overridden(name: str, section: Section, own: dict[str, Any]) -> Section:
    """The values are checked as the run's are. A map of arguments adds to the run's."""
    declared, values = {key: field for key, field, _ in walk(section)}, dict(own)
    if unchecked := {key: value for key, value in own.items() if not _plainly_fits(declared.get(key), value)}:
        problems = Problems()
        typed = getattr(load_config({name: escaped(unchecked)}, [], problems), name)
        problems.raise_any()
        if nested := own.keys() - declared.keys():
            raise ConfigError(f"{name}.{min(nested)} has a dot in its name. Write it as a map inside a map.")
        values |= {key: getattr(typed, key) for key in unchecked}
    for key, value in values.items():
        if key != "function" and isinstance(value, dict) and isinstance(common := getattr(section, key), dict):
            values[key] = common | value
    return replace(section, **values)


def _plainly_fits(field: Field[Any] | None, value: Any) -> bool:
    """Loading a config takes about as long for one key as for all, and a mixture may have a hundred entries."""
    if field is None or field.metadata["choices"]:
        return False
    kind: Any = field.type
    return kind is Any or (kind in (str, str | None) and isinstance(value, kind))
