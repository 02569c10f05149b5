"""Where objects from Python are kept: in the user's cache, so that no run's folder holds a secret that they capture."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from miles.errors import ConfigError
from miles.files import file_digest
from miles.given import private_file


def store_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "miles", "objects").expanduser().resolve()


def keep(name: str, write: Callable[[BinaryIO], object]) -> Path:
    """A private file that appears whole. `{}` in its name stands for the digest of what was written."""
    folder = store_folder()
    try:
        with private_file(folder) as (file, path):
            write(file)
            file.close()
            return path.replace(folder / (name.format(file_digest(path)[:16]) if "{}" in name else name))
    except OSError as error:
        raise ConfigError(
            f"Cannot write in {folder} ({error.strerror or error}), where functions and rows from Python are kept. "
            "Set XDG_CACHE_HOME to a folder of yours with room."
        ) from None
