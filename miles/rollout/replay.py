"""Trains on the samples that another run has saved, with no engine, so that the trainer can be studied alone."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

from miles.errors import MilesError
from miles.files import stream_records
from miles.image import IMAGES, Image
from miles.rollout.context import RolloutContext
from miles.rollout.hooks import RolloutHooks
from miles.sample import Group, group_from_json


def replay_problems(run: str, steps: int, replays_routing: bool) -> Iterator[str]:
    if missing := next((step for step in range(1, steps + 1) if not _file(run, step).is_file()), None):
        fix = f"Set run.steps={missing - 1}" if missing > 1 else "Name a run's folder"
        fix += ", or replay a run with run.save_samples_every=1."
        yield f"run.replay_from: there is no {_file(run, missing)}. {fix}"
    if replays_routing:
        yield "run.replay_from has no record of the engine's experts. Set algorithm.replay_routing=false."


async def replayed(run: str, context: RolloutContext, step: int, *, hooks: RolloutHooks) -> list[Group]:
    """A rollout function. The groups get this run's numbers, which have no gaps where the other run dropped some."""
    image_named = functools.cache(lambda name: Image(Path(run, IMAGES, Path(name).name).read_bytes()))
    try:
        by_group = itertools.groupby(stream_records(_file(run, step)), lambda row: row["group"])
        saved = ({"number": context.next_group().number, "samples": [*rows]} for _, rows in by_group)
        groups = [group_from_json(each, image_named) for each in saved]
    except (ValueError, TypeError, KeyError, FileNotFoundError) as error:
        raise MilesError(f"{_file(run, step)} is not as miles saved it ({error!r}). Restore it.") from None
    if not any(group.usable for group in groups):
        raise MilesError(f"{_file(run, step)} holds no sample to train on. Restore it.")
    return groups


def _file(run: str, step: int) -> Path:
    return Path(run, "samples", f"step_{step}.jsonl")
