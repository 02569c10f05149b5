"""The command line. Each command is a module with `add_arguments` and `run`, and imports what is heavy inside `run`."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from miles.cli import cleanup, doctor, evaluate, export, plan, report, status, submit, train
from miles.devices.host import collect_garbage_rarely
from miles.launch.exits import exit_soon, exit_status

_COMMANDS = {
    "train": train,
    "plan": plan,
    "eval": evaluate,
    "export": export,
    "report": report,
    "doctor": doctor,
    "submit": submit,
    "status": status,
    "cleanup": cleanup,
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="miles", description="Post-trains language models with reinforcement learning."
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        module.add_arguments(command)
    arguments, rest = parser.parse_known_args(argv)
    # argparse allows no option in the middle of a list of words, and leaves those after it.
    if rest and (not hasattr(arguments, "words") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        arguments.words += rest
    collect_garbage_rarely()
    return exit_status(lambda: _COMMANDS[arguments.command].run(arguments))


def run() -> NoReturn:
    exit_soon(status := main())
    sys.exit(status)
