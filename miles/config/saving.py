"""A config as plain data: for plug-ins, and for files."""

import dataclasses
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from miles.config.entry_keys import without_secrets
from miles.config.environment import Reference, at
from miles.config.option import walk
from miles.config.schema import Config


def plain_values(config: Config) -> dict[str, Any]:
    """Resolved, and without the keys that are declared secret."""
    values = _sections(config)
    for key, field, _ in walk(config):
        if field.metadata["secret"]:
            section, name = key.split(".")
            del values[section][name]
    for section in ("data", "eval"):
        values[section]["path"] = without_secrets(values[section]["path"])
    return values


def saved_values(config: Config, stays_reference: Callable[[Reference], bool] = lambda _: True) -> dict[str, Any]:
    """A recipe that gives this config again. What came from the environment is its reference."""
    resolved, values = _sections(config), escaped(plain_values(config))
    for place, reference in config.references.items():
        with suppress(LookupError, TypeError):  # Planning has replaced it, as it does `auto`.
            if stays_reference(reference) and at(resolved, place) == reference.value:
                at(values, place[:-1])[place[-1]] = reference.text
    return dict(values)


def escaped(value: Any) -> Any:
    """Resolved text that looks like an interpolation must read back as text."""
    if isinstance(value, dict):
        return {name: escaped(item) for name, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _sections(config: Config) -> dict[str, Any]:
    return {name: dataclasses.asdict(section) for name, section in vars(config).items() if name != "references"}
