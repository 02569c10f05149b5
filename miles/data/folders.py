"""Chooses the files to read from a folder of shards."""

import glob
import os
import re
from pathlib import Path

from miles.data.files import format_of
from miles.data.formats import READERS
from miles.errors import ConfigError

_TRAIN = "train"
_SPLIT = re.compile(
    r"(?<![a-z])(?:(train)(?:ing)?|(test)(?:ing)?|(val)(?:id|idation)?|(dev)|(eval)(?:uation)?|(hold|held)[-_]?out)"
    r"(?:set|data)?(?![a-z])"
)
# What writers of data sets and their authors leave beside the records.
_SIDE_FILE = re.compile(
    r"(?:dataset_(?:infos?|dict)|dataset-metadata|state|metadata|meta|manifest|config|schema|stats|info)\.json"
    r"|cache-\w+\.arrow|(?:readme|licen[cs]e|citation).*|.*\.(?:md|py|sh|ya?ml|crc|lock)|~\$.*"
)


def find_shards(key: str, folder: Path) -> tuple[list[Path], str | None]:
    """The files that config key `key` means by the folder, in name order, and a warning of those that are left out."""
    inside = (Path(name) for name in sorted(glob.glob("**", root_dir=folder, recursive=True)))
    files = [file for file in inside if not _is_side_file(file) and not (folder / file).is_dir()]
    shards = [file for file in files if format_of(file) in READERS]
    if not shards:
        raise ConfigError(
            f"{key}={folder} is a folder with no Harbor task and no prompt file. Those end in {', '.join(READERS)}."
        )
    chosen = _one_split(key, folder, shards)
    advice = f"Name the files to read, as in {key}={folder / chosen[0].parent}/*{''.join(chosen[0].suffixes[-2:])}"
    if other := next((file for file in chosen if len(file.parts) != len(chosen[0].parts)), None):
        raise ConfigError(f"{key}={folder} has files at several depths, such as {chosen[0]} and {other}. {advice}")
    stems: dict[str, Path] = {}
    for file in chosen:
        if (
            twin := stems.setdefault(str(file).lower().removesuffix(".gz").removesuffix(format_of(file)), file)
        ) != file:
            raise ConfigError(f"{key}={folder} has {twin} and {file}, which may hold the same records. {advice}")
    left = sorted(set(files).difference(chosen))
    warning = f"{key}={folder}: {_some(chosen)} read, and {_some(left)} left out." if left else None
    return [folder / file for file in chosen], warning


def mixed_splits(key: str, pattern: str, files: list[Path]) -> str | None:
    """A warning for a glob that takes in both the training split and another."""
    shared = os.path.commonpath([file.parent for file in files])
    splits = {_split_of(file.relative_to(shared)): file for file in files}
    held_out = next((file for split, file in splits.items() if split not in (None, _TRAIN)), None)
    if held_out and _TRAIN in splits:
        return f"{key}={pattern} reads both {splits[_TRAIN]} and {held_out}, which look like different splits."
    return None


def _one_split(key: str, folder: Path, shards: list[Path]) -> list[Path]:
    """Training takes the training split, and evaluation the one other."""
    splits: dict[str | None, list[Path]] = {}
    for file in shards:
        splits.setdefault(_split_of(file), []).append(file)
    if list(splits) == [None]:
        return shards
    is_training = key == "data.path"
    fitting = [split for split in splits if (split == _TRAIN) == is_training]
    if None not in splits and len(fitting) == 1:
        return splits[fitting[0]]
    if (len(splits) == 1 and not is_training) or (set(splits) == {None, _TRAIN} and is_training):
        return shards
    examples = ", ".join(str(files[0]) for files in splits.values())
    raise ConfigError(
        f"{key}={folder} has no one split for {'training' if is_training else 'evaluation'}, going by the names of its "
        f"files ({examples}). Name the files to read, or a glob that matches them."
    )


def _split_of(file: Path) -> str | None:
    found = _SPLIT.search(str(file).lower())
    return found and found[found.lastindex or 0]


def _is_side_file(file: Path) -> bool:
    return any(part.startswith("_") for part in file.parts) or bool(_SIDE_FILE.fullmatch(file.name.lower()))


def _some(files: list[Path]) -> str:
    names = ", ".join(map(str, files[:3]))
    return f"{names} and {len(files) - 3} more" if len(files) > 3 else names
