"""Train a model, or resume the run in run.dir."""

import argparse

from miles.cli.arguments import add_config_arguments, split_words


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "RECIPE", "a packaged recipe or a YAML file")


def run(arguments: argparse.Namespace) -> None:
    from miles.api import train

    train(*split_words(arguments.words))
