"""Score a model, a run or a checkpoint on the evaluation sets."""

import argparse
import json

from miles.cli.arguments import add_config_arguments, split_words
from miles.tracking.console import logging_to_terminal, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser, "RECIPE | RUN | CHECKPOINT", "what to score; a recipe scores its model.path")


def run(arguments: argparse.Namespace) -> None:
    from miles.launch.evaluate import evaluate_model

    with logging_to_terminal():
        metrics = evaluate_model(*split_words(arguments.words))
    write(json.dumps(metrics) + "\n")
