"""What `miles plan` shows."""

import logging
from collections.abc import Callable, Sequence

from miles.cluster.signals import run_to_end
from miles.launch.planning import planned
from miles.launch.request import Recipe, Request, read_request
from miles.plan.cautions import fit_cautions
from miles.plan.describe import describe_environment, describe_hardware_plan, describe_plan, try_reward
from miles.plan.hardware import plan_on, read_hardware
from miles.secrecy import masked
from miles.tracking.console import logging_to_terminal, printable

log = logging.getLogger(__name__)


def preview(recipe: Recipe, overrides: Sequence[str], on: str | None, write: Callable[[str], None]) -> None:
    """Gives `write` each part as it is ready: trying the reward may take long, or fail. `on` is other hardware."""

    def show(text: str) -> None:
        write(masked(printable(text)) + "\n")

    with logging_to_terminal():
        if on is None:
            return run_to_end(_preview_here(read_request(recipe, overrides), show))
        hardware, request = read_hardware(on), read_request(recipe, overrides)
        plan = plan_on(hardware, request.config, request.problems)
        for caution in fit_cautions(plan.fit):
            log.warning("%s", caution)
        show(describe_hardware_plan(plan, hardware))


async def _preview_here(request: Request, show: Callable[[str], None]) -> None:
    async with planned(request.config, request.problems) as plan:
        show(describe_plan(plan))
        show(await (describe_environment(plan) if plan.openenv else try_reward(plan)))
