"""The command line. Each command is a module with `add_arguments` and `run`, and imports what is heavy inside `run`."""

import argparse
import errno
import os
import sys
import threading
import traceback
from asyncio import CancelledError
from collections.abc import Sequence
from typing import NoReturn

from miles.cli import cleanup, doctor, evaluate, export, plan, report, status, submit, train
from miles.devices.host import collect_garbage_rarely
from miles.errors import MilesError
from miles.files import describe_temporary_disks
from miles.tracking.console import printable, write

_EXIT_S = 10.0
_FULL = (errno.ENOSPC, errno.EDQUOT)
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
    arguments = parser.parse_args(argv)
    collect_garbage_rarely()
    try:
        _COMMANDS[arguments.command].run(arguments)
    except MilesError as error:
        _report("\n".join([str(error), *getattr(error, "__notes__", [])]))
        return error.exit_status
    except KeyboardInterrupt:
        return 1
    except (Exception, CancelledError) as error:
        is_full = isinstance(error, OSError) and error.errno in _FULL
        _report("".join(traceback.format_exception_only(error) if is_full else traceback.format_exception(error)))
        return 1
    return 0


def _report(text: str) -> None:
    if any(os.strerror(number) in text for number in _FULL):
        text = f"{text.rstrip()}\n{describe_temporary_disks()}"
    write(printable(text.rstrip()) + "\n", error=True)


def run() -> NoReturn:
    """The program. Python would wait for ever for a thread that a plug-in has left stuck."""
    status = main()
    watchdog = threading.Timer(_EXIT_S, os._exit, [status])
    watchdog.daemon = True
    watchdog.start()
    sys.exit(status)
