"""What the driver keeps in a checkpoint: its state, the state's arrays, and a list of the files to find damage by."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from miles.config.saving import escaped
from miles.errors import ConfigError, DamagedCheckpoint, MilesError
from miles.files import commit_file, file_digest, start_file, write_text
from miles.rundir.directory import FORMAT, RunDirectory, check_format

TRAINER_FOLDER = "trainer"
_STATE, _ARRAYS, _FILES = "state.json", "arrays.npz", "files.json"
_ARRAY = "__array__"


def find_checkpoint(path: str | Path, key: str) -> Path:
    """A checkpoint's folder, or the newest checkpoint of a run's folder."""
    run = RunDirectory(path)
    if any((run.path / name).exists() for name in (_STATE, _FILES, f"{TRAINER_FOLDER}/.metadata")):
        return run.path
    if steps := run.checkpoint_steps():
        return run.checkpoint(steps[-1])
    raise ConfigError(f"{key}: {path} is neither a checkpoint nor a run that has one. Name RUN/checkpoints/step_N.")


def write_state(checkpoint: Path, state: dict[str, Any]) -> None:
    arrays: list[np.ndarray] = []

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            arrays.append(value)
            return {_ARRAY: f"arr_{len(arrays) - 1}"}
        return value.item() if getattr(value, "shape", None) == () else str(value)

    write_text(checkpoint / _STATE, json.dumps({"format": FORMAT} | state, default=plain))
    if arrays:
        with start_file(checkpoint / _ARRAYS) as file:
            np.savez(file, *arrays)
        commit_file(checkpoint / _ARRAYS)


def seal(checkpoint: Path) -> None:
    """Once all of it is written."""
    files = (path for path in sorted(checkpoint.rglob("*")) if path.is_file())
    write_text(checkpoint / _FILES, json.dumps({str(path.relative_to(checkpoint)): _mark(path) for path in files}))


def read_state(checkpoint: Path) -> dict[str, Any]:
    """Its `step`, the run's `config` as a recipe, the `rollout`'s state and the step's `metrics`.

    If it has `facts`, they are the run's at that step. This finds a file that is missing or cut, and damage to any
    but the tensors, which are verified as they are read.
    """
    state = _read_json(checkpoint / _STATE)
    if "format" not in state:
        raise DamagedCheckpoint.at(checkpoint / _STATE, "is not a file that miles wrote")
    check_format(checkpoint / _STATE, state["format"])
    if state["format"] == 1:
        return state | {"config": escaped(state["config"])}
    for name, mark in _read_json(checkpoint / _FILES).items():
        if not (checkpoint / name).is_file():
            raise DamagedCheckpoint.at(checkpoint / name, "is missing")
        if (found := _mark(checkpoint / name)) != mark:
            is_cut = found[0] < mark[0]
            raise DamagedCheckpoint.at(checkpoint / name, "is cut short" if is_cut else "is not as it was written")
    if not (checkpoint / _ARRAYS).exists():
        return state
    with np.load(checkpoint / _ARRAYS, allow_pickle=False) as arrays:
        return _read_json(
            checkpoint / _STATE, object_hook=lambda each: arrays[each[_ARRAY]] if _ARRAY in each else each
        )


def _mark(path: Path) -> list[Any]:
    """The ranks' files are too large for the driver to read, and each tensor in them has a checksum of its own."""
    return [path.stat().st_size, None if path.suffix == ".distcp" else file_digest(path)]


def _read_json(path: Path, **options: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes(), **options))
    except FileNotFoundError:
        raise DamagedCheckpoint.at(path, "is missing") from None
    except OSError as error:
        raise MilesError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError) as error:
        raise DamagedCheckpoint.at(path, f"cannot be read ({error})") from None
