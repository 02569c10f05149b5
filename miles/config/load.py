"""Builds a typed config from a recipe's values and Hydra overrides, and finds all of their mistakes at once."""

import difflib
import re
import shlex
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from miles.config.entry_keys import option_at
from miles.config.entry_overrides import entry_key
from miles.config.environment import find_references
from miles.config.option import value_problems, walk
from miles.config.paths import anchored
from miles.config.revisions import stale_revisions
from miles.config.schema import Config
from miles.errors import ConfigError, Problems
from miles.secrecy import hidden, hide

_DEFAULTS = {key: value for key, _, value in walk(Config())}
_TYPES = {key: field.type for key, field, _ in walk(Config())}
SECTIONS = {key.rpartition(".")[0] for key in _TYPES}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", list: "a list", dict: "a map"}


class Assignment(str):
    """An override from Python. It carries its value, since Hydra's grammar cannot spell every one."""

    value: Any


def load_config(
    values: Mapping[str, Any], overrides: Sequence[str], problems: Problems, recipe_folder: Path | None = None
) -> Config:
    """A key with a bad value keeps its default, so that the checks that follow can still run."""
    tree = OmegaConf.structured(Config)
    for node in (tree, *(tree[section] for section in SECTIONS)):  # It takes a frozen class for read-only.
        OmegaConf.set_readonly(node, False)
    for key, value in leaves(values):
        _assign(tree, key, anchored(key, value, recipe_folder), problems)
    given = list(_parse(overrides, problems))
    for key, value in given:
        _assign(tree, key, anchored(key, value, None), problems)
    for key in stale_revisions([dict(leaves(values)), dict(given)]):
        OmegaConf.update(tree, key, None)
    references, resolved = find_references(tree), {}
    for key in _TYPES:
        try:
            value = OmegaConf.select(tree, key, throw_on_missing=True)
            resolved[key] = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except OmegaConfBaseException as error:
            problems.add(_unresolved(key, error))
    config = Config(references=references).updated(resolved)
    for key, field, value in walk(config):
        if field.metadata["secret"] and len(token := (value or "").strip()) > 3 and token not in hidden():
            hide({token: f"${{{key}}}"})
    for key, problem in list(value_problems(config)):
        problems.add(problem)
        config = config.updated({key: _DEFAULTS[key]})
    if config.data.epochs and any(key == "run.steps" for key, _ in given):
        problems.add("run.steps would be replaced by what data.epochs gives. Remove it, or add data.epochs=null.")
    return config


def quoted_override(key: str, text: str) -> str:
    """An override that a shell and Hydra both pass on unchanged."""
    if re.fullmatch(r"[\w/.-]+", text, re.ASCII):
        return f"{key}={text}"
    return shlex.quote(f"{key}={QuotedString(text, Quote.double).with_quotes()}")


def leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A recipe's values by their dotted keys."""
    for name, value in values.items():
        key = f"{prefix}{name}"
        if key in SECTIONS and (value is None or isinstance(value, Mapping)):
            yield from leaves(value or {}, f"{key}.")
        else:
            yield key, value


def _parse(overrides: Sequence[str], problems: Problems) -> Iterator[tuple[str, Any]]:
    parser = OverridesParser.create()
    for text in overrides:
        key, _, value = text.partition("=")
        if isinstance(text, Assignment):
            yield key, text.value
            continue
        # Hydra would split such text at a comma, or read 007 as a number.
        option = ".".join(option_at(tuple(key.split("."))))
        if _TYPES.get(option) in (str, str | None) and value and value[0] not in "'\"" and value != "null":
            yield key, value
            continue
        try:
            override = parser.parse_override(text)
        except HydraException:
            # Hydra's grammar has no place for a file name in another script.
            if value and value[0] not in "[{'\"" and _TYPES.get(key) is Any:
                yield key, value
                continue
            if _TYPES.get(key) == list[str] and not re.search("['\"]", value):  # Nor for "=" or "~" in a list.
                yield key, [item.strip() for item in value.removeprefix("[").removesuffix("]").split(",")]
                continue
            problems.add(
                f"Cannot read the override of {key}. Write key=value, and quote text with symbols: {key}=\"'...'\"."
            )
            continue
        key = override.key_or_group
        if override.is_sweep_override():
            problems.add(f"{key} has several values. Give one, or write a list in brackets: {key}=[a,b].")
        else:
            yield from leaves({key: _DEFAULTS.get(key) if override.is_delete() else override.value()})


def _assign(tree: DictConfig, key: str, value: Any, problems: Problems) -> None:
    owner = next((known for known in _TYPES if key == known or key.startswith(f"{known}.")), None)
    if owner is None or (owner != key and _TYPES[owner] not in (Any, dict[str, Any])):
        is_pasted = "\N{NO-BREAK SPACE}" in f"{key}{value}"
        problems.add(
            f"{key} holds a no-break space, as text from a web page can. Retype it." if is_pasted else _unknown(key)
        )
        return
    try:
        key = entry_key(tree, key)
    except ConfigError as error:
        problems.add(*error.problems)
        return
    if owner != key and not OmegaConf.is_config(OmegaConf.select(tree, owner, throw_on_resolution_failure=False)):
        OmegaConf.update(tree, owner, {}, merge=False)
    if isinstance(value, str) and _TYPES[owner] == list[str]:
        value = [value]
    if isinstance(value, float) and value.is_integer() and _TYPES[owner] in (int, int | None):
        value = int(value)  # 1e3
    try:
        merges = isinstance(value, Mapping) and bool(value) and _TYPES[owner] == dict[str, Any]
        OmegaConf.update(tree, key, value, merge=merges, force_add=True)
    except (OmegaConfBaseException, ValueError) as error:
        kind = _TYPES[owner]
        names = [_KINDS[k] for k in (typing.get_origin(kind), kind, *typing.get_args(kind)) if k in _KINDS]
        problems.add(f"{key}={value} must be {names[0]}." if names else f"{key}: {str(error).splitlines()[0]}")


def _unresolved(key: str, error: Exception) -> str:
    cause = str(error).splitlines()[0]
    if variable := re.search(r"Environment variable '(.*?)' not found", cause):
        return f"{key} comes from the environment variable {variable[1]}, which is not set. Export it."
    return f"{key}: {cause}. Give it a value, or write a literal ${{ as \\${{."


def _unknown(key: str) -> str:
    if key in SECTIONS:
        return f"{key} is a section. Set its keys, such as {next(k for k in _TYPES if k.startswith(f'{key}.'))}."
    same_name = [known for known in _TYPES if known.endswith(f".{key.rpartition('.')[2]}")]
    close = difflib.get_close_matches(key.lower(), _TYPES, 1, 0.8) or same_name[:3]
    hint = f"Did you mean {' or '.join(close)}?" if close else "`miles train --help` lists the keys."
    return f"{key} is not a key. {hint}"
