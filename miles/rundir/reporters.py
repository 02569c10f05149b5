"""Processes that read a run's files as they grow: the sinks, and the writer of report.html.

The loop never waits for one, and none can fail a run.
"""

import asyncio
import dataclasses
import json
import logging
import os
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from miles.cluster.guard import Guarded
from miles.config.tracking import TrackingConfig
from miles.files import write_text
from miles.rundir.directory import RunDirectory
from miles.tracking.sinks import Order

log = logging.getLogger(__name__)

_POLL_S = 0.05
_FINISH_S = 30.0
_REPORT_EVERY_S = 60.0
_REPORT_SHARE = 0.01  # Of one core. The page of a long run takes longer to write, so it is written less often.


class _Process:
    """One reporter, which dies with the driver."""

    def __init__(self, name: str, arguments: Sequence[str], scratch: Path, logs: Path) -> None:
        self._name, self._log, self._scratch = name, logs / f"{name}.log", scratch
        with self._log.open("a") as output:
            self._guarded = Guarded([sys.executable, "-P", "-m", *arguments], scratch, os.environ, output)

    async def wait(self, *, warn: bool = True) -> bool:
        """Whether it ended well. If not, tells the user. Cancelling this stops the process."""
        try:
            while self._guarded.is_running():
                await asyncio.sleep(_POLL_S)
        finally:
            self._guarded.stop()
            shutil.rmtree(self._scratch, ignore_errors=True)  # A guard that has only just begun leaves it.
        if self._guarded.process.returncode and warn:
            cause = self._log.read_text("utf-8", "replace").strip().rpartition("\n")[2]
            log.warning("%s failed, which does not affect training: %s\nIts log: %s", self._name, cause, self._log)
        return not self._guarded.process.returncode


class Reporters:
    """A job's reporters: the writer of its report, and a process for each sink."""

    def __init__(self, config: TrackingConfig, directory: RunDirectory) -> None:
        self._config, self._directory = config, directory
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._status: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    def start(self, first_step: int) -> None:
        """From here on, metrics.jsonl must only grow."""
        work = {"report": self._keep_report()}
        if self._config.tensorboard:
            work["tensorboard"] = self._keep_sink("tensorboard", first_step)
        if self._config.wandb_project:
            work["wandb"] = self._keep_sink("wandb", first_step)
        for name, each in work.items():
            self._tasks[name] = asyncio.create_task(each, name=name)
            self._tasks[name].add_done_callback(_warn_of_error)

    async def finish(self, status: int, *, patient: bool) -> None:
        self._status.set_result(status)
        try:
            if self._tasks and patient:
                for late in (await asyncio.wait(self._tasks.values(), timeout=_FINISH_S))[1]:
                    log.warning(
                        "%s had not finished after %g s, and was stopped. `miles report` still has every step.",
                        late.get_name(),
                        _FINISH_S,
                    )
        finally:
            for task in self._tasks.values():
                task.cancel()
            await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def _keep_sink(self, sink: str, first_step: int) -> None:
        scratch = _new_scratch()
        order = Order(sink, self._options(sink), str(self._directory.path), first_step, str(scratch / "ending"))
        arguments = ["miles.tracking.sinks", json.dumps(dataclasses.asdict(order))]
        process = _Process(sink, arguments, scratch, self._directory.logs)
        ended: asyncio.Future[Any] = asyncio.ensure_future(process.wait())
        try:
            await asyncio.wait([ended, self._status], return_when=asyncio.FIRST_COMPLETED)
            if not ended.done():
                write_text(Path(order.ending), str(self._status.result()))
            elif ended.result():
                log.warning("%s was stopped from outside. The next resume sends what it missed.", sink)
            await ended
        finally:
            ended.cancel()
            await asyncio.wait([ended])

    def _options(self, sink: str) -> dict[str, Any]:
        if sink == "tensorboard":
            return {}
        if not (run_id := self._directory.facts.get("wandb_id")):
            self._directory.note(wandb_id=(run_id := secrets.token_hex(6)))
        return {"project": self._config.wandb_project, "offline": self._config.wandb_offline, "run_id": run_id}

    async def _keep_report(self) -> None:
        pause, directory, is_written = _REPORT_EVERY_S, self._directory, True
        while True:
            await asyncio.wait([self._status], timeout=pause)
            is_last, began = self._status.done(), time.monotonic()
            process = _Process("report", ["miles", "report", str(directory.path)], _new_scratch(), directory.logs)
            is_written = await process.wait(warn=is_last or is_written)  # A passing fault must not end the pages.
            if is_last:
                return log.info("Report: %s", directory.report) if is_written else None
            pause = max(_REPORT_EVERY_S, (time.monotonic() - began) / _REPORT_SHARE)


def _new_scratch() -> Path:
    """Not in the run's folder, whose path may be too long for the socket that W&B makes there."""
    return Path(tempfile.mkdtemp(prefix="miles-"))


def _warn_of_error(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.warning("%s failed, which does not affect training: %s", task.get_name(), error)
