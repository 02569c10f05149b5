"""Train a model, or resume the run in run.dir."""

import argparse

import psutil

from miles.cli.arguments import add_config_arguments, split_words


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "RECIPE", "a packaged recipe or a YAML file")
    parser.usage = f"{parser.usage} [--multirun]"
    # It takes the words after it, because argparse allows no option in the middle of a list of words.
    parser.add_argument(
        "-m",
        "--multirun",
        nargs="*",
        metavar="key=a,b",
        help="run each combination of values as a job, all on one pool of devices, or with LoRA on one base",
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.multirun is None:
        from miles.launch.train import train

        train(*split_words(arguments.words), began=psutil.Process().create_time())
    else:
        from miles.launch.sweep import sweep

        sweep(*split_words(arguments.words + arguments.multirun))
