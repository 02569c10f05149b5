"""Files and folders that appear whole or not at all."""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from miles.errors import ConfigError, MilesError

PARTIAL = ".partial-"


def partial_name(path: Path) -> Path:
    return path.with_name(f"{PARTIAL}{path.name}")


@contextmanager
def explaining_disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MilesError(f"Cannot write {path}: {error.strerror}. Free some space there, then resume.") from None


def describe_temporary_disks() -> str:
    """For an error that says that a disk is full, and not which."""
    folders = dict.fromkeys([os.environ.get("TMPDIR") or tempfile.gettempdir(), "/tmp", "/dev/shm", os.getcwd()])
    free = ", ".join(f"{shutil.disk_usage(each).free >> 20} MiB in {each}" for each in folders if os.path.isdir(each))
    return f"Free space: {free}. Free some, or set TMPDIR to a folder with room."


def file_digest(path: Path) -> str:
    """Quick enough for a model's weights. It finds accidents, not forgeries."""
    from xxhash import xxh3_128

    with path.open("rb") as file:
        return hashlib.file_digest(file, xxh3_128).hexdigest()


def json_lines(records: Iterable[Any]) -> str:
    return "".join(json.dumps(record, default=str) + "\n" for record in records)


def stream_records(path: Path) -> Iterator[dict[str, Any]]:
    """A line without its end is still being written, or was cut by a kill. A resume removes files."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.endswith(b"\n") and line.strip():
                try:
                    yield dict(json.loads(line))
                except (ValueError, TypeError) as error:
                    raise ConfigError(f"{path}, line {number} is damaged ({error}). Remove that line.") from None


def write_text(path: Path, text: str) -> None:
    write_parts(path, [text.encode()])


def write_parts(path: Path, parts: Iterable[bytes]) -> None:
    with start_file(path) as file:
        file.writelines(parts)
    commit_file(path)


@contextmanager
def start_file(path: Path) -> Iterator[BinaryIO]:
    """A file to fill, for `commit_file` to put at `path`."""
    with explaining_disk_errors(path):
        path.parent.mkdir(exist_ok=True)
        with partial_name(path).open("wb") as file:
            yield file


def commit_file(path: Path) -> None:
    with explaining_disk_errors(path):
        partial_name(path).replace(path)


def new_folder(name: str) -> Path:
    """Made here and now, so that two runs that start in the same second get one each."""
    stem, number = f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}", 1
    while True:
        path = Path(stem if number == 1 else f"{stem}-{number}")
        try:
            path.mkdir(parents=True)
            return path
        except FileExistsError:
            number += 1
        except OSError as error:
            raise ConfigError(f"Cannot make {path} ({error.strerror}). Set run.dir.") from None


def start_folder(path: Path) -> Path:
    """An empty folder to fill, for `commit_folder` to put at `path`."""
    partial = partial_name(path)
    shutil.rmtree(partial, ignore_errors=True)
    with explaining_disk_errors(path):
        partial.mkdir(parents=True)
    return partial


def commit_folder(path: Path) -> None:
    """Synced first, so that the name never points at data that a power cut would lose."""
    with explaining_disk_errors(path):
        for each in [*partial_name(path).rglob("*"), partial_name(path)]:
            sync(each)
        if path.exists():
            remove_folder(path)
        partial_name(path).rename(path)
        sync(path.parent)


def remove_folder(path: Path) -> None:
    doomed = path.with_name(f"{PARTIAL}old-{path.name}")
    path.rename(doomed)
    shutil.rmtree(doomed)


def remove_partials(folder: Path) -> None:
    for path in [*folder.glob(f"{PARTIAL}*"), *folder.glob(f"*/{PARTIAL}*")]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def joined_digest(digests: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(digests).encode()).hexdigest()
