"""Resolves what `data.path` says into streams of records."""

import functools
import glob
import itertools
import logging
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from miles.data.addition import addition_records
from miles.data.arrow import read_batches
from miles.data.files import Records, format_of
from miles.data.folders import find_shards, mixed_splits
from miles.data.formats import READERS
from miles.data.records import Fields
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


@dataclass(frozen=True)
class Source:
    """One entry of the path option."""

    name: str
    weight: float | None
    streams: list[Stream]


def resolve_sources(key: str, path: Any) -> list[Source]:
    entries = list(path) if isinstance(path, Sequence) and not isinstance(path, str) else [path]
    if not path:
        raise ConfigError(f"{key} is not set. Name a prompt file, as in {key}=prompts.jsonl.")
    problems, sources = Problems(), []
    for entry in entries:
        with problems.collect():
            name, weight, rows = _read_entry(key, entry)
            streams = [
                replace(s, read=functools.partial(_sliced, s.read, rows)) if rows else s for s in _streams(key, name)
            ]
            sources.append(Source(name, weight, streams))
    problems.raise_any()
    return sources


def _read_entry(key: str, entry: Any) -> tuple[str, float | None, slice | None]:
    settings = dict(entry) if isinstance(entry, Mapping) else {"path": entry}
    name, weight, rows = (settings.pop(each, None) for each in ("path", "weight", "rows"))
    if settings or not name or not isinstance(name, str | Path):
        raise ConfigError(f"{key}: {entry!r} is not understood. Give a path, or {{path: a.jsonl, weight: 2}}.")
    if weight is not None and (type(weight) not in (int, float) or not 0 < weight < math.inf):
        raise ConfigError(f"{key}: the weight of {name} is {weight!r}. Give a number above 0.")
    is_pair = isinstance(rows, list) and len(rows) == 2 and all(end is None or type(end) is int for end in rows)
    if rows is not None and not is_pair:
        raise ConfigError(
            f"{key}: the rows of {name} are {rows!r}. Give a start and a stop, as in [0, 100] or [-5, null]."
        )
    return str(name), weight, slice(*rows) if rows else None


def _sliced(read: Callable[[Fields], Records], rows: slice, fields: Fields) -> Records:
    if min(rows.start or 0, rows.stop or 0) < 0:
        rows = slice(*rows.indices(sum(1 for _ in read(fields))))
    return itertools.islice(read(fields), rows.start, rows.stop)


def _streams(key: str, name: str) -> list[Stream]:
    if name.startswith("builtin:"):
        if name not in _BUILT_IN:
            raise ConfigError(f"{key}={name} is not known. Use one of: {', '.join(_BUILT_IN)}.")
        return [Stream(name, "record", lambda _: enumerate(addition_records(_BUILT_IN[name]), 1))]
    if name.startswith("hf:"):
        return [Stream(name, "record", functools.partial(_read_data_set, key, name))]
    path = Path(name).expanduser()
    if path.is_dir() and (tasks := find_tasks(path)):
        return [Stream(name, "task", lambda fields: read_tasks(tasks, fields.required[0]))]
    files, warning = find_shards(key, path) if path.is_dir() else _files(key, name)
    return [_file_stream(file, None if number else warning) for number, file in enumerate(files)]


def _file_stream(file: Path, warning: str | None) -> Stream:
    """The warning waits for the reading, since a path is resolved more than once."""
    unit = "record" if format_of(file) in (".parquet", ".arrow") else "line"
    return Stream(str(file), unit, functools.partial(_read_file, file, warning))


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


def _read_data_set(key: str, name: str, fields: Fields) -> Records:
    """`hf:NAME[:SUBSET][@SPLIT]`."""
    import datasets

    location, _, split = name.removeprefix("hf:").partition("@")
    location, _, subset = location.partition(":")
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Its download counter is a request to another host.
    try:
        data_set = datasets.load_dataset(location, subset or None, split=split or "train")
    except Exception as error:  # The library has no common base for the errors of the hub, the network and parsing.
        raise ConfigError(f"{key}={name} cannot be loaded: {error}\nThe form is hf:NAME[:SUBSET][@SPLIT].") from None
    tables = data_set.with_format("arrow").iter(batch_size=1024)
    return read_batches((batch for table in tables for batch in table.to_batches()), fields)
