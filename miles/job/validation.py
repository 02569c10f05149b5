"""The loss on a set of conversations, which the trainer measures with no engine."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from miles.errors import MilesError
from miles.job.bracket import Devices, Trainer
from miles.rollout.evaluation import EvalSet
from miles.sample import Group
from miles.tracking.console import status
from miles.tracking.uncertainty import RowScore, with_stderr

log = logging.getLogger(__name__)

_RECORDS_PER_RANK = 64  # In one call. It bounds the driver's memory, and how long a signal waits.


@dataclass(frozen=True)
class Result:
    """One evaluation of one set. A loss has no groups, since nothing is sampled for it."""

    groups: list[Group]
    metrics: dict[str, float]
    rows: list[RowScore]


async def measure_losses(
    sets: Sequence[EvalSet], devices: Devices, version: int, check_stop: Callable[[], None] = lambda: None
) -> dict[str, Result]:
    """Of those that are scored by their loss.

    Stop it by raising from `check_stop`. A call that is cancelled may have reached only some ranks, which then hang.
    """
    if not (sets := [each for each in sets if each.by_loss]):
        return {}
    size = _RECORDS_PER_RANK * len(devices.ranks)
    async with devices.training() as trainer:
        with devices.stopwatch.phase("eval"):
            return {each.name: await _measure(each, trainer, size, version, check_stop) for each in sets}


async def _measure(own: EvalSet, trainer: Trainer, size: int, version: int, check_stop: Callable[[], None]) -> Result:
    count, rows = len(own.prompts), []
    for first in range(0, count, size):
        check_stop()
        status(f"        evaluating {own.name}, {first} of {count} conversations")
        groups = [Group(number, [own.prompts.sample(number)]) for number in range(first, min(first + size, count))]
        for group in (each for each in groups if not each.usable):
            log.warning("The loss on %s leaves out a conversation. %s", own.name, group.samples[0].error)
        groups = [each for each in groups if each.usable]
        for group, loss in zip(groups, await trainer.losses(groups) if groups else [], strict=True):
            [sample] = group.samples
            rows.append(RowScore(sample.row, own.digests[group.number], loss, sum(sample.loss_mask)))
    if not rows:
        raise MilesError(f'No conversation of the evaluation set "{own.name}" has its images any more. Restore them.')
    counts = {"samples": len(rows), "tokens": sum(row.count for row in rows), "weight_version": version}
    figures = with_stderr("loss", rows) | counts
    return Result([], {f"eval/{own.name}/{key}": value for key, value in figures.items()}, rows)
