"""Trains on the samples that another run has saved, with no engine, so that the trainer can be studied alone."""

import functools
import itertools
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from miles.config.agent import AgentConfig
from miles.config.schema import Config, EvalConfig
from miles.errors import ConfigError, MilesError
from miles.files import stream_records
from miles.rollout.context import RolloutContext
from miles.rollout.hooks import RolloutHooks
from miles.sample import Group, group_from_json


def leave_out_generation(config: Config) -> None:
    """So that the saved config of the run that is replayed can serve as it is."""
    config.eval, config.agent = EvalConfig(), AgentConfig()
    config.rollout.generate = config.rollout.function = config.rollout.filter = None


def replay_function(config: Config) -> Callable[..., Awaitable[list[Group]]]:
    """The rollout function, once run.steps is known."""
    if problems := list(_problems(config)):
        raise ConfigError(*problems)
    return functools.partial(_replayed, config)


def _problems(config: Config) -> Iterator[str]:
    steps = range(1, config.run.steps + 1)
    if missing := next((step for step in steps if not _file(config, step).is_file()), None):
        fix = f"Set run.steps={missing - 1}" if missing > 1 else "Name a run's folder"
        yield (
            f"run.replay_from: there is no {_file(config, missing)}. "
            f"{fix}, or replay a run with run.save_samples_every=1."
        )
    if config.algorithm.replay_routing:
        yield "run.replay_from has no record of the engine's experts. Set algorithm.replay_routing=false."


async def _replayed(config: Config, context: RolloutContext, step: int, *, hooks: RolloutHooks) -> list[Group]:
    """The groups get this run's numbers, which have no gaps where the other run dropped some."""
    try:
        by_group = itertools.groupby(stream_records(_file(config, step)), lambda row: row["group"])
        groups = [group_from_json({"number": context.next_group().number, "samples": [*rows]}) for _, rows in by_group]
    except (ValueError, TypeError, KeyError) as error:
        raise MilesError(f"{_file(config, step)} is not as miles saved it ({error!r}). Restore it.") from None
    if not any(group.usable for group in groups):
        raise MilesError(f"{_file(config, step)} holds no sample to train on. Restore it.")
    return groups


def _file(config: Config, step: int) -> Path:
    return Path(config.run.replay_from or "", "samples", f"step_{step}.jsonl")
