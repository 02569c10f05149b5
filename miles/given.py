"""Functions and classes that were given to miles as objects, as each process finds them.

Each has a small module, which a plug-in's name points to, and a pickle beside it. The pickle holds all that the object
captures, secrets too, so only its owner may read it.
"""

import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from miles.errors import MilesError

PICKLE = ".miles-pickle"
originals: dict[Path, Any] = {}  # By module file, in the process that was given them. The driver uses these.


class Header(NamedTuple):
    """What comes before the object in its pickle."""

    import_folders: list[str]
    problem: str | None  # Why the object itself is not there.


def load(module_file: str) -> Any:
    """What such a module calls."""
    with (path := Path(module_file)).with_suffix(PICKLE).open("rb") as file:
        header = pickle.load(file)
        sys.path += [folder for folder in header.import_folders if folder not in sys.path]
        if path in originals:
            return originals[path]
        if header.problem:
            raise MilesError(f"It could not be saved ({header.problem}). Give it to miles again, from Python.")
        return pickle.load(file)


def pickle_of(name: str) -> Path | None:
    """If the plug-in of this name is such an object."""
    where = name.rpartition(":")[0]
    path = Path(where.removesuffix(".py") + PICKLE)
    return path if where.endswith(".py") and path.is_file() else None


def why_not_copied(name: str) -> str | None:
    """Why no other process can load the plug-in of this name, if it is such an object and none can."""
    if not (path := pickle_of(name)):
        return None
    with path.open("rb") as file:
        return pickle.load(file).problem


@contextmanager
def private_file(folder: Path) -> Iterator[tuple[BinaryIO, Path]]:
    """A file that only this user can read, in a folder that only they can open. Rename it to keep it."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)
    descriptor, name = tempfile.mkstemp(prefix=".partial-", dir=folder)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file, Path(name)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(name)


def copy_privately(source: Path, folder: Path) -> None:
    with private_file(folder) as (file, path), source.open("rb") as original:
        shutil.copyfileobj(original, file)
        file.close()
        path.replace(folder / source.name)
