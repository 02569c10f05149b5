"""A run's config as it may leave the user's disk, in a page or to a tracking service."""

import re
from pathlib import Path
from typing import Any

import yaml

_MASK = "(hidden)"
_FREE_FORM = [("run", "plugin_args"), ("reward", "url"), ("engine", "args"), ("slurm", "args"), ("slurm", "setup")]
_SECRET = re.compile(r"(key|token|secret|passw|credential|auth)|://[^/]*@", re.IGNORECASE)


def read_masked(path: Path) -> dict[str, Any]:
    """The schema knows its own secrets, which are never saved. It cannot know those in what users write freely."""
    config = dict(yaml.safe_load(path.read_bytes()))
    for section, key in _FREE_FORM:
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
