"""A run's config as it may leave the user's disk, in a page or to a tracking service."""

import re
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import yaml

from miles.config.entry_keys import reward_maps
from miles.config.environment import FREE_FORM

_MASK = "(hidden)"
_SECRET = re.compile(r"(key|token|secret|passw|credential|auth)|://[^/]*@", re.IGNORECASE)
_RANDOM = re.compile(r"^sk-|(?=[a-z]*\d)[a-z\d]{16}|[a-z\d]{32}", re.IGNORECASE)
_PATH = r"[\w./~+-]+"
_FLAG = r"-[a-zA-Z]|--[a-z][a-z_-]*"
_REFERENCE = r"\$\{oc\.env:\w+\}"
_PLAIN_ARGUMENT = re.compile(rf"{_FLAG}|{_REFERENCE}|{_PATH}\.(py|sh|[cm]?js|ts|rb|pl)")


def read_masked(path: Path) -> dict[str, Any]:
    config = dict(yaml.safe_load(path.read_bytes()))
    command = config.get("agent", {}).get("command")
    config = mask_config(config, lambda _: _MASK)
    if command:
        config["agent"]["command"] = _masked_command(command)
    return config


def mask_config(config: dict[str, Any], mask: Callable[[str], str]) -> dict[str, Any]:
    """The schema knows its own secrets, which are never saved. It cannot know those in what users write freely."""
    for settings, key in _free_form(config):
        if key != "env":
            settings[key] = _masked(settings[key], "", mask)
    if variables := config.get("agent", {}).get("env"):
        config["agent"]["env"] = [re.sub(r"(?s)=(.*)", lambda own: f"={mask(own[1])}", each) for each in variables]
    return config


def without_typed_keys(data: Any, config_path: Path) -> Any:
    """`data`, less the keys that were typed into the config. An agent may print its command or its variables."""
    config = yaml.safe_load(config_path.read_bytes())
    free_form = [settings[key] for settings, key in _free_form(config)]
    keys = sorted(_keys_in(str(free_form)), key=len, reverse=True)
    return _replaced(data, re.compile("|".join(map(re.escape, keys)))) if keys else data


def _free_form(config: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    """Each such key that is there, with the map that has it. A source may have its own of the reward's."""
    own = [each for section in ("data", "eval") for each in reward_maps(config.get(section, {}).get("path"))]
    for section, key in (each.split(".") for each in FREE_FORM):
        yield from ((each, key) for each in [config.get(section, {}), *own * (section == "reward")] if key in each)


def _keys_in(text: str) -> list[str]:
    """The words that are long and random, as an API's key is."""
    return [word for word in re.findall(r"\w[\w-]{15,}", text, re.ASCII) if _RANDOM.search(word)]


def _replaced(value: Any, keys: re.Pattern[str]) -> Any:
    if isinstance(value, dict):
        return {name: _replaced(item, keys) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(item, keys) for item in value]
    return keys.sub(_MASK, value) if isinstance(value, str) else value


def _masked(value: Any, name: str, mask: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _masked(item, f"{name} {key}", mask) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, name, mask) for item in value]
    return mask(value) if isinstance(value, str) and (_SECRET.search(f"{name} {value}") or _keys_in(value)) else value


def _masked_command(command: str) -> str:
    """Any argument may be a key, under any flag or none. So only the program, scripts and flags' names stay."""
    try:
        program, *arguments = shlex.split(command)
    except ValueError:
        return _MASK
    shown = program if re.fullmatch(f"{_PATH}|{_REFERENCE}", program) else _MASK
    return " ".join([shown, *map(_masked_argument, arguments)])


def _masked_argument(word: str) -> str:
    flag, equals, value = word.partition("=")
    if equals and re.fullmatch(_FLAG, flag):
        return f"{flag}={_masked_argument(value)}"
    return word if _PLAIN_ARGUMENT.fullmatch(word) else _MASK
