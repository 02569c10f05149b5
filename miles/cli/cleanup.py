"""List the agent sandboxes whose removal was never confirmed, and try again."""

import argparse
import socket
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from miles.errors import ConfigError, MilesError
from miles.tracking.console import printable, write

if TYPE_CHECKING:
    from miles.agents.markers import Markers, Record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN", help="by default, this folder and all under runs/")


def run(arguments: argparse.Namespace) -> None:
    from miles.agents.markers import FOLDER, Markers
    from miles.run.directory import RunDirectory

    if missing := [folder for folder in arguments.runs if not folder.expanduser().is_dir()]:
        raise ConfigError(f"There is no folder {missing[0]}. Name a run's folder.")
    roots = [folder.expanduser() for folder in arguments.runs] or [Path(), *Path("runs").glob("*")]
    folders = sorted({found.parent for root in roots for found in [*root.glob(FOLDER), *root.glob(f"*/{FOLDER}")]})
    outcomes = []
    for folder in folders:
        markers, directory = Markers(folder), RunDirectory(folder)
        with ExitStack() as held:
            try:
                held.enter_context(directory.owned() if directory.exists else nullcontext())
                records = markers.records()
            except ConfigError:  # It is running, so a sandbox without a marker is in use.
                records = [record for record in markers.records() if record.cause]
            outcomes += [_try_again(markers, record, folder) for record in records]
    if not outcomes:
        write("No sandbox is left.\n")
    if left := outcomes.count(False):
        raise MilesError(f"{left} of {len(outcomes)} sandboxes may still exist.")


def _try_again(markers: "Markers", record: "Record", folder: Path) -> bool:
    from miles.agents.runner import Runner

    cause = record.cause or "The run ended while it was in use."
    write(printable(f"{folder}: {record.spec.name} on {record.host} (runner {record.runner_pid})\n  {cause}\n"))
    if record.host != socket.gethostname():
        write(f"  Not tried: run this command on {printable(record.host)}.\n")
        return False
    try:
        Runner(record.kind, record.spec).remove()
    except Exception as error:  # A plug-in can raise anything.
        markers.mark(record, f"{cause}\nThen: {error}")
        write(printable(f"  Still not confirmed: {error}\n"))
        return False
    markers.clear(record)
    write("  Removed.\n")
    return True
