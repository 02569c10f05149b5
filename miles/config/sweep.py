"""Expands Hydra's sweeps into the overrides of each job, and names the jobs."""

import collections
import hashlib
import itertools
import re
from collections.abc import Sequence

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from miles.config.option import walk
from miles.config.schema import Config
from miles.errors import ConfigError, Problems

_FIELDS = {key: field for key, field, _ in walk(Config())}
_COMMON = ("run.dir", "run.device", "pool.", "cluster.")
_LONGEST_VALUE, _LONGEST_NAME = 32, 120


def expand(overrides: Sequence[str]) -> dict[str, list[str]]:
    """Each job's overrides, by a name for its folder that depends only on its own values."""
    problems, choices = Problems(), []
    for text in overrides:
        with problems.collect():
            choices.append(_choices(text))
    problems.raise_any()
    jobs = {}
    for chosen in itertools.product(*choices):
        swept = [text for text, among in zip(chosen, choices, strict=True) if len(among) > 1]
        jobs[_name(swept)] = list(chosen)
    return jobs


def _choices(text: str) -> list[str]:
    key, _, value = text.partition("=")
    field = _FIELDS.get(key.lstrip("+"))
    # Hydra would read 007 as a number, and has no place for a file name in another script.
    is_plain_text = not re.search(r"""["'(\[{]""", value) and not (field and field.type not in (str, str | None))
    values = [each.strip() for each in value.split(",")] if is_plain_text else _hydra_values(text)
    if len(values) < 2:
        return [f"{key}={values[0]}"] if values and not is_plain_text else [text]
    if key.lstrip("+").startswith(_COMMON) or (field and field.metadata["secret"]):
        raise ConfigError(
            f"{key} cannot differ between the jobs of a sweep. Give one value, in quotes if it has commas."
        )
    if "" in values:
        raise ConfigError(f"{text} has an empty value. Remove the extra comma, and any space after a comma.")
    if repeated := [each for each, count in collections.Counter(values).items() if count > 1]:
        raise ConfigError(f"{key} has the value {repeated[0]} twice. To repeat an experiment, sweep run.seed.")
    return [f"{key}={each}" for each in values]


def _hydra_values(text: str) -> list[str]:
    """Empty if it is no sweep. What Hydra cannot read is left for the config's own checks to name."""
    try:
        override = OverridesParser.create().parse_override(text)
    except HydraException:
        return ["", ""] if text.endswith(",") else []
    if not override.is_sweep_override():
        return []
    if not (override.is_discrete_sweep() and (values := _listed(override))):
        raise ConfigError(f"{text} is not a list of values. Write a,b,c or range(start,stop,step).")
    return values


def _listed(override: Override) -> list[str]:
    try:
        return list(override.sweep_string_iterator())
    except HydraException:  # A glob, which only a config group has options for.
        return []


def _name(swept: Sequence[str]) -> str:
    """Safe in a shell and in an override. Whatever had to be left out is made up for by a digest."""
    pairs = [text.lstrip("+").split("=", 1) for text in swept]
    exact = "_".join(f"{key}-{value}" for key, value in pairs) or "job"
    short = "_".join(f"{key}-{value.rstrip('/').rpartition('/')[2][-_LONGEST_VALUE:]}" for key, value in pairs) or "job"
    name = re.sub(r"[^\w.-]+", "-", short, flags=re.ASCII)[:_LONGEST_NAME].strip("-")
    return name if name == exact else f"{name}-{hashlib.sha256(exact.encode(errors='replace')).hexdigest()[:6]}"
