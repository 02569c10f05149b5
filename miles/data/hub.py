"""Hugging Face data sets, named as `hf:NAME[:SUBSET][@SPLIT]`, and the commits that they are pinned to."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from miles.config.entries import Entry
from miles.data.arrow import read_batches
from miles.data.files import Records
from miles.data.records import Fields
from miles.errors import ConfigError

_COMMIT = re.compile(r"[0-9a-f]{40}")


def pin_name(entry: Entry) -> str | None:
    """Its key in `data.revisions`, if it is on the hub: the data set's name, and any revision that the entry has."""
    location = _split(entry.path)[0]
    if not entry.path.startswith("hf:") or os.path.isdir(location):
        return None
    return f"{location}@{entry.revision}" if entry.revision else location


def revision_of(entry: Entry, revisions: Mapping[str, Any]) -> str | None:
    return str(revisions.get(pin_name(entry) or "") or entry.revision or "") or None


def find_commit(key: str, name: str, revision: str | None) -> str | None:
    """The commit that a revision means now. Without the hub, the cached one. None for what has no commits."""
    if revision and _COMMIT.fullmatch(revision):
        return revision
    location, subset, _ = _split(name)
    with _loading(key, name) as datasets:
        if not revision:
            found = datasets.load_dataset_builder(location, subset).hash
            return str(found) if _COMMIT.fullmatch(found or "") else None
        from huggingface_hub import HfApi

        options: dict[str, Any] = {"revision": revision, "local_files_only": datasets.config.HF_HUB_OFFLINE}
        return HfApi().resolve_revision(location, repo_type="dataset", **options).resolved


def read_data_set(key: str, name: str, revision: str | None, fields: Fields) -> Records:
    location, subset, split = _split(name)
    commit = revision and find_commit(key, name, revision)
    with _loading(key, name) as datasets:
        if commit:
            data_set = _prepared(datasets, location, subset, commit).as_dataset(split)
        else:
            data_set = datasets.load_dataset(location, subset, split=split)
    tables = data_set.with_format("arrow").iter(batch_size=1024)
    return read_batches((batch for table in tables for batch in table.to_batches()), fields)


def _prepared(datasets: Any, location: str, subset: str | None, commit: str) -> Any:
    builder = datasets.load_dataset_builder(location, subset, revision=commit)
    if builder.hash != commit:  # Without the hub, datasets 5.2 takes its newest copy, whatever was asked for.
        names = {"repo_id": location, "dataset_name": builder.dataset_name, "config_name": builder.config.name}
        cached, builder = builder.hash, type(builder)(**names, version=str(builder.config.version), hash=commit)
        if not os.path.isdir(builder.cache_dir):
            raise ConfigError(
                f"the hub does not give its commit {commit}, and the cache has {cached}. "
                "Load it once where the hub can be reached, or name the cached commit in data.revisions."
            )
    builder.download_and_prepare()
    return builder


@contextmanager
def _loading(key: str, name: str) -> Iterator[Any]:
    """Gives the `datasets` library, and explains its errors."""
    import datasets

    # Its download counter and its viewer's column types are requests to other hosts. A commit never gets the latter.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
    try:
        yield datasets
    except ConfigError as error:
        raise ConfigError(f"{key}={name} cannot be loaded: {error}") from None
    except Exception as error:  # The library has no common base for the errors of the hub, the network and parsing.
        raise ConfigError(f"{key}={name} cannot be loaded: {error}\nThe form is hf:NAME[:SUBSET][@SPLIT].") from None


def _split(name: str) -> tuple[str, str | None, str]:
    location, _, split = name.removeprefix("hf:").partition("@")
    location, _, subset = location.partition(":")
    return location, subset or None, split or "train"
