"""The prompts that a run has had, so that changed data neither moves its held-out set nor repeats a prompt."""

import hashlib
from array import array
from dataclasses import astuple
from typing import Any

import numpy as np

from miles.config.schema import Config
from miles.data import PromptSet
from miles.data.order import Drawn
from miles.data.roster import Roster, fingerprint
from miles.errors import ConfigError
from miles.files import commit_file, start_file, stream_records
from miles.plan.inputs import Prompts
from miles.rollout.evaluation import eval_settings
from miles.rundir.directory import RunDirectory


def save_rosters(directory: RunDirectory, prompts: Prompts) -> str:
    """Of the training prompts, and then of the held-out ones. Returns their file's name."""
    sets = [prompts.training, *(each.prompts for each in prompts.evaluation if not each.settings.path)]
    arrays = [values for each in sets if each for values in astuple(each.roster)]
    name = f"prompts/{hashlib.sha256(b''.join(values.tobytes() for values in arrays)).hexdigest()[:16]}.npz"
    with start_file(directory.path / name) as file:
        np.savez(file, *arrays)
    commit_file(directory.path / name)
    return name


def held_out_before(directory: RunDirectory, config: Config) -> Roster | None:
    """None if the run holds nothing out, or is now asked for another number."""
    if not (config.eval.holdout and directory.exists and directory.has_begun):
        return None
    saved = directory.facts.get("settings") or directory.saved_recipe()
    if saved.get("eval.holdout") != config.eval.holdout and ("eval", "holdout") not in config.references:
        return None
    if name := directory.facts.get("rosters"):
        held = _read(directory, name)[1:]  # One for each source.
        return Roster(*map(np.concatenate, zip(*map(astuple, held), strict=True))) if held else None
    return _evaluated(directory, config) if config.run.allow_changes else None


def drawn_before(directory: RunDirectory, changes: list[dict[str, Any]], prompts: PromptSet) -> Drawn | None:
    """What the ledger has up to the last change of the order, if there was one."""
    if not (until := max((each["step"] for each in changes if each["reorders"]), default=0)):
        return None
    columns = {name: array("q") for name in ("step", "group", "row", "epoch")}
    for entry in stream_records(directory.ledger):
        for name, values in columns.items() if entry["step"] <= until else ():
            values.append(entry[name])
    steps, numbers, rows, epochs = map(np.array, columns.values())
    next_epochs, since = np.full(len(prompts), -1), 0
    for change in changes:
        # Format 1 has no roster. Its rows are taken to keep their numbers, as they do when data is appended.
        then = _read(directory, change["earlier_rosters"])[0] if change["earlier_rosters"] else prompts.roster
        own = (since < steps) & (steps <= change["step"]) & np.isin(rows, then.rows)
        moved = then.places_in(prompts.roster)
        if own.any():  # Those that the run had may not have been drawn yet.
            had = then.rows <= (then.rows[-1] if change["earlier_rosters"] else rows.max())
            np.maximum.at(next_epochs, moved[had & (moved >= 0)], 0)
        places = moved[np.searchsorted(then.rows, rows[own])]
        np.maximum.at(next_epochs, places[places >= 0], epochs[own][places >= 0] + 1)
        since = change["step"]
    return Drawn(np.unique(numbers), next_epochs)


def _read(directory: RunDirectory, name: str) -> list[Roster]:
    try:
        with np.load(directory.path / name, allow_pickle=False) as file:
            arrays = list(file.values())
    except Exception as error:  # NumPy's and zipfile's errors have no common base.
        raise ConfigError(
            f"{directory.path / name} cannot be read ({error}). Restore it, or use run.fork_from."
        ) from None
    return [Roster(*arrays[start : start + 3]) for start in range(0, len(arrays), 3)]


def _evaluated(directory: RunDirectory, config: Config) -> Roster:
    """Format 1 knows its held-out prompts only from the samples of their evaluation."""
    [name] = (name for name, settings in eval_settings(config.eval, 1).items() if not settings.path)
    samples = (sample for file in directory.path.glob(f"eval/{name}/step_*.jsonl") for sample in stream_records(file))
    prompts = dict(sorted({sample["row"]: fingerprint(sample["prompt"]) for sample in samples}.items()))
    return Roster(np.array([*prompts]), np.zeros(len(prompts), np.uint64), np.array([*prompts.values()], np.uint32))
