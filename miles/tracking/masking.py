"""A run's config as it may leave the user's disk, in a page or to a tracking service."""

import re
from pathlib import Path
from typing import Any

import yaml

from miles.config.environment import FREE_FORM

_MASK = "(hidden)"
_SECRET = re.compile(r"(key|token|secret|passw|credential|auth)|://[^/]*@", re.IGNORECASE)


def read_masked(path: Path) -> dict[str, Any]:
    """The schema knows its own secrets, which are never saved. It cannot know those in what users write freely."""
    config = dict(yaml.safe_load(path.read_bytes()))
    for section, key in (each.split(".") for each in FREE_FORM if each != "agent.env"):
        if key in config.get(section, {}):
            config[section][key] = _masked(config[section][key], "")
    if variables := config.get("agent", {}).get("env"):
        config["agent"]["env"] = [re.sub(r"(?s)=.*", f"={_MASK}", entry) for entry in variables]
    return config


def _masked(value: Any, name: str) -> Any:
    if isinstance(value, dict):
        return {key: _masked(item, f"{name} {key}") for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, name) for item in value]
    return _MASK if isinstance(value, str) and _SECRET.search(f"{name} {value}") else value
