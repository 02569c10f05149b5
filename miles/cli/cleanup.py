"""List the agent sandboxes whose removal was never confirmed, and try again."""

import argparse
from pathlib import Path

from miles.errors import ConfigError, MilesError
from miles.tracking.console import printable, write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN", help="by default, this folder and all under runs/")


def run(arguments: argparse.Namespace) -> None:
    from miles.agents.sandbox.cleanup import clean_up

    roots = [folder.expanduser() for folder in arguments.runs]
    if missing := [folder for folder in roots if not folder.is_dir()]:
        raise ConfigError(f"There is no folder {missing[0]}. Name a run's folder.")
    outcomes = []
    for words, is_gone in clean_up(roots or [Path(), *Path("runs").glob("*")]):
        write(printable(words) + "\n")
        outcomes.append(is_gone)
    if not outcomes:
        write("No sandbox is left.\n")
    if left := outcomes.count(False):
        raise MilesError(f"{left} of {len(outcomes)} sandboxes may still exist.")
