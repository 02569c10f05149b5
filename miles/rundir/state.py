"""What the driver keeps in a checkpoint: its state, the state's arrays, and a list of the files to find damage by."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from miles.config.saving import escaped
from miles.errors import ConfigError, DamagedCheckpoint, MilesError
from miles.files import commit_file, file_digest, partial_name, start_file, write_text
from miles.rundir.directory import FORMAT, RunDirectory, check_format

TRAINER_FOLDER = "trainer"
_STATE, _ARRAYS, _FILES = "state.json", "arrays.bin", "files.json"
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
    """The arrays follow one another in one file, each as .npy has it. An archive would cost far more for each."""
    with start_file(checkpoint / _ARRAYS) as file:

        def plain(value: Any) -> Any:
            if isinstance(value, np.ndarray):
                offset = file.tell()
                np.save(file, value, allow_pickle=False)
                return {_ARRAY: offset}
            return value.item() if getattr(value, "shape", None) == () else str(value)

        text = json.dumps({"format": FORMAT} | state, default=plain)
        has_arrays = bool(file.tell())
    if has_arrays:
        commit_file(checkpoint / _ARRAYS)
    else:
        partial_name(checkpoint / _ARRAYS).unlink()
    write_text(checkpoint / _STATE, text)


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
    with (checkpoint / _ARRAYS).open("rb") as file:

        def with_array(each: dict[str, Any]) -> Any:
            if _ARRAY not in each:
                return each
            file.seek(each[_ARRAY])
            return np.load(file, allow_pickle=False)

        return _read_json(checkpoint / _STATE, object_hook=with_array)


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
