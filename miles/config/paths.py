"""The files that a config names: finding them, and finding them again after their folder has moved."""

import glob
import os
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from miles.config.entry_keys import ENTRY_LISTS, option_at

Locate = Callable[[str], str | None]  # What to write for a file's name, or None to leave it.

_PATHS = ("model.path", "data.path", "eval.path", "run.fork_from", "run.replay_from", "algorithm.teacher", "lora.path")


def anchored(key: str, value: Any, recipe_folder: Path | None) -> Any:
    """Makes file names absolute, so that a run resumes from any folder. A recipe's own folder is tried first."""

    def locate(file: str) -> str | None:
        folders = filter(None, (recipe_folder, Path.cwd()))
        path = next(filter(_exists, (os.path.abspath(each / os.path.expanduser(file)) for each in folders)), None)
        return None if key == "agent.command" and not os.path.isfile(path or "") else path

    return map_files(key, value, locate)


def found_again(key: str, value: Any, run_folder: Path) -> Any:
    """A saved path that is gone is looked for by its longest ending, in the folders above the run and in this one.

    Only the run's owner's files count: a folder such as /tmp may hold anyone's. A resume compares the contents.
    """

    def locate(file: str) -> str | None:
        if not os.path.isabs(file) or "${" in file or _exists(file):
            return None
        parts, folders, owner = Path(file).parts, [*run_folder.parents[:-1], Path.cwd()], run_folder.stat().st_uid
        for path in (str(folder.joinpath(*parts[start:])) for start in range(1, len(parts)) for folder in folders):
            found = [path] if os.path.exists(path) else glob.glob(path)
            if found and path != str(run_folder) and all(os.lstat(each).st_uid == owner for each in found):
                return path
        return None

    return map_files(key, value, locate)


def placeless(key: str, value: Any) -> Any:
    """The value, less what says only where its files are. That is for those whose contents a resume compares."""
    if key == "agent.command":
        return map_files(key, value, lambda word: os.path.basename(word) if os.path.isfile(word) else None)
    if key in ("model.path", "algorithm.teacher"):  # The path counts only where the contents are not known.
        return value
    return map_files(key, value, os.path.basename if key == "run.replay_from" else lambda _: "file")


def map_files(key: str, value: Any, locate: Locate) -> Any:
    """The value of `key`, with each file that it names replaced."""
    key = ".".join(option_at(tuple(key.split("."))))
    if isinstance(value, Mapping):
        return {name: map_files(_inner_key(key, name, value), item, locate) for name, item in value.items()}
    if isinstance(value, list):
        return [map_files(key, item, locate) for item in value]
    if not isinstance(value, str) or not value:
        return value
    if key == "agent.command":
        return _map_words(value, locate)
    if key == "agent.mounts":
        file, colon, rest = value.partition(":")
    elif value.rpartition(":")[0].endswith(".py"):
        file, colon, rest = value.rpartition(":")
    elif any(key == each or key.startswith(f"{each}.") for each in _PATHS):
        file, colon, rest = value, "", ""
    else:
        return value
    return f"{(file and locate(file)) or file}{colon}{rest}"


def _inner_key(key: str, name: str, values: Mapping[str, Any]) -> str:
    """Beside an entry's path are settings, and a name such as `maths` is not the folder `maths`."""
    if key.startswith(ENTRY_LISTS) and "path" in values and name != "path":
        return "reward" if name == "reward" else f"data.{name}"
    return f"reward.{name}" if key == "reward" else key


def _map_words(command: str, locate: Locate) -> str:
    """A program's bare name is for PATH to find."""
    try:
        words = shlex.split(command)
    except ValueError:  # The agent's own check explains it.
        return command
    return shlex.join(((number or "/" in word) and locate(word)) or word for number, word in enumerate(words))


def _exists(path: str) -> bool:
    return os.path.exists(path) or bool(glob.glob(path))
