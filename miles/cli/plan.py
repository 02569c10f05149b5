"""Check a config, and show its devices, memory, first prompt and reward. Starts no worker."""

import argparse

from miles.cli.arguments import add_config_arguments, split_words
from miles.tracking.console import logging_to_terminal, printable, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "RECIPE", "a packaged recipe or a YAML file")


def run(arguments: argparse.Namespace) -> None:
    from miles.api import read_request
    from miles.run.describe import describe_plan, try_reward
    from miles.run.stop import run_to_end
    from miles.session import planned

    async def show() -> None:
        request = read_request(*split_words(arguments.words))
        async with planned(request.config, request.problems) as plan:
            write(printable(describe_plan(plan)) + "\n")
            write(printable(await try_reward(plan)) + "\n")

    with logging_to_terminal():
        run_to_end(show())
