"""Check a config, and show its devices, memory, first prompt and reward. Starts no worker."""

import argparse

from miles.cli.arguments import add_config_arguments, split_words
from miles.tracking.console import write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "RECIPE", "a packaged recipe or a YAML file")
    parser.usage = f"{parser.usage} [--on GPUS]"
    parser.add_argument(
        "--on",
        metavar="GPUS",
        help="plan for other hardware, from the model's config alone: 8xH100, 4x8xH100 for four nodes, or 2x48GiB",
    )


def run(arguments: argparse.Namespace) -> None:
    from miles.launch.preview import preview

    preview(*split_words(arguments.words), arguments.on, write)
