"""A run's config as it may leave the user's disk, in a page or to a tracking service."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from miles.config.environment import FREE_FORM

_MASK = "(hidden)"
_SECRET = re.compile(r"(key|token|secret|passw|credential|auth)|://[^/]*@", re.IGNORECASE)


def read_masked(path: Path) -> dict[str, Any]:
    return mask_config(dict(yaml.safe_load(path.read_bytes())), lambda _: _MASK)


def mask_config(config: dict[str, Any], mask: Callable[[str], str]) -> dict[str, Any]:
    """The schema knows its own secrets, which are never saved. It cannot know those in what users write freely."""
    for section, key in (each.split(".") for each in FREE_FORM if each != "agent.env"):
        if key in config.get(section, {}):
            config[section][key] = _masked(config[section][key], "", mask)
    if variables := config.get("agent", {}).get("env"):
        config["agent"]["env"] = [re.sub(r"(?s)=(.*)", lambda own: f"={mask(own[1])}", each) for each in variables]
    return config


def _masked(value: Any, name: str, mask: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _masked(item, f"{name} {key}", mask) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, name, mask) for item in value]
    return mask(value) if isinstance(value, str) and _SECRET.search(f"{name} {value}") else value
