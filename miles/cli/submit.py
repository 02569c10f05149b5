"""Submit a run to Slurm. It saves before its time limit, and is requeued until it has finished."""

import argparse

from miles.cli.arguments import add_config_arguments, split_words
from miles.launch.slurm.notices import hold_notices
from miles.tracking.console import logging_to_terminal, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "RECIPE", "a packaged recipe, a YAML file, or a run to resume")
    parser.usage = f"{parser.usage} [--dry-run]"
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--dry-run", action="store_true", help="print the batch script, and submit nothing")
    modes.add_argument("--task", action="store_true", help="be one node's task of a job, as the batch script asks")


def run(arguments: argparse.Namespace) -> None:
    if arguments.task:
        hold_notices()
    from miles.launch.request import read_request
    from miles.launch.slurm import submit, task

    words = arguments.words
    with logging_to_terminal():
        if arguments.task:
            task.run(read_request(*split_words(words)), words)
        elif not arguments.dry_run:
            submit.submit(read_request(*split_words(words)), words)
        else:
            write(submit.preview(read_request(*split_words(words)), words))
