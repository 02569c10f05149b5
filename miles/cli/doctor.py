"""Test this machine with a tiny model, and say what to fix."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as run.device or cluster.address")


def run(arguments: argparse.Namespace) -> None:
    from miles.doctor.examine import examine

    examine(arguments.overrides)
