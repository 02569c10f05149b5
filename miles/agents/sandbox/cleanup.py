"""Another try at the sandboxes that runs have left."""

import socket
from collections.abc import Iterator
from pathlib import Path

import psutil

from miles.agents.runner import Runner
from miles.agents.sandbox.markers import FOLDER, LEFT_BEHIND, Markers, Record
from miles.config.load import load_config
from miles.config.recipe import read_recipe
from miles.config.saving import plain_values
from miles.errors import Problems
from miles.plugins import share_config


def clean_up(roots: list[Path]) -> Iterator[tuple[str, bool]]:
    """For each sandbox of these runs, or of a sweep's runs: what happened, and whether it is known to be gone."""
    here = socket.gethostname()
    for run in sorted({found.parent for root in roots for found in [*root.glob(FOLDER), *root.glob(f"*/{FOLDER}")]}):
        markers = Markers(run)
        if (config := run / "config.yaml").exists():  # For a sandbox plug-in.
            share_config(plain_values(load_config(read_recipe(config), [], Problems())))
        for record in markers.records():
            title = f"{run}: {record.spec.name} on {record.host} (runner {record.runner_pid})"
            if record.host != here:
                cause = record.cause or "It is in use, or its run was killed."
                yield f"{title}\n  {cause}\n  Not tried: run this command on {record.host}.", False
            elif record.cause or not psutil.pid_exists(record.runner_pid):
                outcome = _try_again(markers, record)
                yield f"{title}\n  {record.cause or LEFT_BEHIND}\n  {outcome or 'Removed.'}", not outcome


def _try_again(markers: Markers, record: Record) -> str | None:
    try:
        Runner(record.kind, record.spec).remove()
    except Exception as error:  # A plug-in can raise anything.
        markers.mark(record, f"{LEFT_BEHIND}\nThen: {error}")
        return f"Still not confirmed: {error}"
    markers.clear(record)
    return None
