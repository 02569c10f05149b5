"""Resolves what `data.path` says into streams of records."""

import functools
import glob
import itertools
import logging
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from miles.config.entries import Entry, read_entries
from miles.data.addition import addition_records
from miles.data.files import Records, format_of
from miles.data.folders import find_shards, mixed_splits
from miles.data.formats import READERS
from miles.data.hub import pin_name, read_data_set, revision_of
from miles.data.records import Fields
from miles.data.seeds import PREFIX, read_seeds, seed_record
from miles.data.tasks import find_tasks, read_tasks
from miles.errors import ConfigError, Problems

log = logging.getLogger(__name__)

_BUILT_IN = {"builtin:addition/train": "train", "builtin:addition/test": "test"}


@dataclass(frozen=True)
class Stream:
    """One file or data set. `unit` is what its positions count."""

    name: str
    unit: str
    read: Callable[[Fields], Records]
    folder: Path = Path()  # Where the paths in its records start.


@dataclass(frozen=True)
class Source:
    """One entry of the path option, and what it names."""

    entry: Entry
    streams: list[Stream]


TaskReader = Callable[[str, Entry], Stream]  # For a `gym:` entry, and the config key that named it.


def resolve_sources(
    key: str, path: Any, revisions: Mapping[str, Any] | None = None, gym: TaskReader | None = None
) -> list[Source]:
    problems, sources = Problems(), []
    for entry in read_entries(key, path):
        with problems.collect():
            if entry.revision and not pin_name(entry):
                raise ConfigError(f"{key}: {entry.path} is not on the hub, so it has no revision. Remove that.")
            if entry.task_options and not entry.is_gym:
                raise ConfigError(f"{key}: {entry.path} is not a gym: task, so it has no options. Remove them.")
            if gym and entry.is_gym:
                streams = [gym(key, entry)]
            else:
                streams = _streams(key, entry.path, revision_of(entry, revisions or {}))
            if entry.rows:
                streams = [replace(each, read=functools.partial(_sliced, each.read, entry.rows)) for each in streams]
            sources.append(Source(entry, streams))
    problems.raise_any()
    return sources


def _sliced(read: Callable[[Fields], Records], rows: slice, fields: Fields) -> Records:
    if min(rows.start or 0, rows.stop or 0) < 0:
        rows = slice(*rows.indices(sum(1 for _ in read(fields))))
    return itertools.islice(read(fields), rows.start, rows.stop)


def _streams(key: str, name: str, revision: str | None) -> list[Stream]:
    if name.startswith("builtin:"):
        if name not in _BUILT_IN:
            raise ConfigError(f"{key}={name} is not known. Use one of: {', '.join(_BUILT_IN)}.")
        return [Stream(name, "record", lambda _: enumerate(addition_records(_BUILT_IN[name]), 1))]
    if name.startswith("hf:"):
        return [Stream(name, "record", functools.partial(read_data_set, key, name, revision))]
    if name.startswith(PREFIX):
        seeds = read_seeds(key, name)
        return [Stream(name, "record", lambda _: enumerate(map(seed_record, seeds), 1))]
    path = Path(name).expanduser()
    if path.is_dir() and (tasks := find_tasks(path)):
        return [Stream(name, "task", lambda fields: read_tasks(tasks, fields.required[0]))]
    files, warning = find_shards(key, path) if path.is_dir() else _files(key, name)
    return [_file_stream(file, None if number else warning) for number, file in enumerate(files)]


def _file_stream(file: Path, warning: str | None) -> Stream:
    """The warning waits for the reading, since a path is resolved more than once."""
    unit = "record" if format_of(file) in (".parquet", ".arrow") else "line"
    return Stream(str(file), unit, functools.partial(_read_file, file, warning), file.parent)


def _files(key: str, name: str) -> tuple[list[Path], str | None]:
    path = Path(name).expanduser()
    files = [path] if path.exists() else [Path(match) for match in sorted(glob.glob(str(path), recursive=True))]
    files = [file for file in files if not file.is_dir()]
    if not files:
        hint = "" if path.suffix else f", or write hf:{name} for a Hugging Face data set"
        raise ConfigError(f"{key}={name}: there is no file {path.absolute()}. Check the path{hint}.")
    for file in files:
        if format_of(file) not in READERS:
            raise ConfigError(f"{key}: the format of {file} is not known. Use one of: {', '.join(READERS)} (or .gz).")
    return files, mixed_splits(key, name, files)


def _read_file(path: Path, warning: str | None, fields: Fields) -> Records:
    if warning:
        log.warning("%s", warning)
    try:
        yield from READERS[format_of(path)](path, fields)
    except (OSError, EOFError, zlib.error, ValueError) as error:  # Arrow's are OSError or ValueError.
        raise ConfigError(f"{path} cannot be read: {error}. Check that it is whole and has the right suffix.") from None
