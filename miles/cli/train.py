"""Train a model, or resume the run in run.dir."""

import argparse

import psutil

from miles.cli.arguments import add_config_arguments, split_words


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "RECIPE", "a packaged recipe or a YAML file")
    parser.usage = f"{parser.usage} [--multirun]"
    parser.add_argument(
        "-m",
        "--multirun",
        action="store_true",
        help="run each combination of key=a,b as a job, all on one pool of devices, or with LoRA on one base",
    )


def run(arguments: argparse.Namespace) -> None:
    if not arguments.multirun:
        from miles.launch.train import train

        train(*split_words(arguments.words), began=psutil.Process().create_time())
    else:
        from miles.launch.sweep import sweep

        sweep(*split_words(arguments.words))
