"""Check a config, and show its devices, memory, first prompt and reward. Starts no worker."""

import argparse
import logging

from miles.cli.arguments import add_config_arguments, split_words
from miles.tracking.console import logging_to_terminal, printable, write

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "RECIPE", "a packaged recipe or a YAML file")
    parser.usage = f"{parser.usage} [--on GPUS]"
    # It takes the words after it, because argparse allows no option in the middle of a list of words.
    parser.add_argument(
        "--on",
        nargs="+",
        metavar="GPUS",
        help="plan for other hardware, from the model's config alone: 8xH100, 4x8xH100 for four nodes, or 2x48GiB",
    )


def run(arguments: argparse.Namespace) -> None:
    from miles.cluster.signals import run_to_end
    from miles.launch.planning import planned
    from miles.launch.request import read_request
    from miles.plan.cautions import fit_cautions
    from miles.plan.describe import describe_hardware_plan, describe_plan, try_reward
    from miles.plan.hardware import plan_on, read_hardware

    async def show() -> None:
        request = read_request(*split_words(arguments.words))
        async with planned(request.config, request.problems) as plan:
            write(printable(describe_plan(plan)) + "\n")
            write(printable(await try_reward(plan)) + "\n")

    with logging_to_terminal():
        if arguments.on:
            text, *words = arguments.on
            hardware, request = read_hardware(text), read_request(*split_words(arguments.words + words))
            plan = plan_on(hardware, request.config, request.problems)
            for caution in fit_cautions(plan.fit):
                log.warning("%s", caution)
            write(printable(describe_hardware_plan(plan, hardware)) + "\n")
        else:
            run_to_end(show())
