"""Removes the functions and rows that no run needs any more. Each run that names some has a note among them."""

import hashlib
import json
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from miles.errors import ConfigError
from miles.objects.store import keep, store_folder

KEPT_S = 30 * 24 * 3600
_STEM = re.compile(r"(?:object_|rows-)[0-9a-f]{16}")


def hold_objects(run: Path) -> None:
    """Keeps what the config in this folder names, and what it has named before, while the folder exists."""
    store, folder = store_folder(), run.resolve()
    if not (stems := _named_in(folder / "config.yaml")):
        return
    note = store / f"run-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}.json"
    # A node may have the cache read-only, and another start may be emptying it. A damaged note stops all removal.
    with suppress(ConfigError, OSError, ValueError, KeyError):
        earlier = json.loads(note.read_bytes())["stems"] if note.exists() else []
        content = {"folder": str(folder), "stems": sorted({*earlier, *stems})}
        keep(note.name, lambda file: file.write(json.dumps(content).encode()))
        _remove_expired(store)


def _remove_expired(store: Path) -> None:
    held: set[str] = set()
    for note in store.glob("run-*.json"):
        content = json.loads(note.read_bytes())
        if _may_exist(Path(content["folder"]), set(content["stems"])):
            note.touch()
        if _has_expired(note):
            note.unlink()
        else:
            held.update(content["stems"])
    for path in [*store.iterdir(), *store.glob("__pycache__/*")]:
        if path.is_file() and held.isdisjoint(_STEM.findall(path.name)) and _has_expired(path):
            path.unlink()


def _may_exist(run: Path, stems: set[str]) -> bool:
    """It may have been renamed. If the folder above it is gone too, it may have moved, or its disk may be away."""
    if run.exists() or not run.parent.exists():
        return True
    return any(stems & _named_in(config) for config in run.parent.glob("*/config.yaml"))


def _named_in(config: Path) -> set[str]:
    try:
        return set(_STEM.findall(config.read_text(errors="replace")))
    except OSError:  # Such as another user's run.
        return set()


def _has_expired(path: Path) -> bool:
    return path.stat().st_mtime < time.time() - KEPT_S
