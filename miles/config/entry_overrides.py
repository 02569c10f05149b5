"""Overrides that reach into an entry, such as `data.path.maths.weight=2`."""

from typing import Any

from omegaconf import DictConfig, OmegaConf

from miles.config.entry_keys import ENTRY_KEYS, ENTRY_LISTS
from miles.errors import ConfigError


def entry_key(tree: DictConfig, key: str) -> str:
    """The key, with an entry's place for its name. A short form on the way is spelled out in `tree`, to be added to."""
    if not key.startswith(tuple(f"{each}." for each in ENTRY_LISTS)):
        return key
    section, _, *names = key.split(".")
    sections: Any = OmegaConf.to_container(tree[section])
    reached, value = f"{section}.path", sections["path"]
    if section == "data" and isinstance(value, str) and names[0] in ENTRY_KEYS:
        OmegaConf.update(tree, reached, value := {"path": value}, merge=False)
    while names:
        name = names.pop(0)
        if isinstance(value, list):
            number = _place(key, reached, value, name)
            reached, value = f"{reached}.{number}", value[number]
        else:
            reached, value = f"{reached}.{name}", value.get(name) if isinstance(value, dict) else None
        if names and value and not isinstance(value, dict):
            inner = "function" if "reward" in reached.split(".") else "path"
            if isinstance(value, str) or (name == "reward" and not names[0].isdecimal()):
                OmegaConf.update(tree, reached, value := {inner: value}, merge=False)
    return reached


def _place(key: str, reached: str, entries: list[Any], name: str) -> int:
    names = [str(each["name"]) if isinstance(each, dict) and "name" in each else None for each in entries]
    if names.count(name) == 1:
        return names.index(name)
    if name.removeprefix("-").isdecimal() and -len(entries) <= int(name) < len(entries):
        return int(name) % len(entries)
    known = [each if each and names.count(each) == 1 else str(number) for number, each in enumerate(names)]
    raise ConfigError(f'{key}: {reached} has no one entry "{name}". Use one of: {", ".join(known) or "none"}.')
