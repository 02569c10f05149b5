"""When to save, making a checkpoint appear whole or not at all, and which ones to keep."""

import asyncio
import logging
import shutil
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import Any

from miles.config.saving import saved_values
from miles.config.schema import Config
from miles.errors import MilesError, WorkerError
from miles.files import commit_folder, explaining_disk_errors, partial_name, remove_folder, start_folder
from miles.job.bracket import Devices, Trainer
from miles.resume.identity import weights_digest
from miles.rundir.chat_files import adapt_chat_files
from miles.rundir.directory import RunDirectory
from miles.rundir.state import TRAINER_FOLDER, seal, write_state
from miles.tracking.console import size
from miles.trainer import checkpoint_bytes
from miles.weights.sender import SendingWorker

log = logging.getLogger(__name__)

_SAVING_SHARE, _LONGEST_INTERVAL_S = 0.02, 30 * 60
_ASSUMED_LATENCY_S, _ASSUMED_BYTES_PER_S = 0.2, 500e6  # Until a save has been timed.


def save_interval(cost_s: float) -> float:
    """The seconds of work between two saves that each hold up training for `cost_s`."""
    return min(_LONGEST_INTERVAL_S, cost_s / _SAVING_SHARE - cost_s)


def _is_nth(step: int, every: int | None) -> bool:
    return bool(step and every and step % every == 0)


class Checkpoints:
    """A job's saves. `last_step` is the newest that it has begun, and `has_failed` whether that one failed."""

    def __init__(
        self, config: Config, directory: RunDirectory, devices: Devices, rollout_state: Callable[[], dict[str, Any]]
    ) -> None:
        self._config, self._directory, self._devices, self._rollout_state = config, directory, devices, rollout_state
        self.last_step, self.has_failed = directory.last_step, False
        spec = devices.spec
        self._bytes = checkpoint_bytes(spec.model, spec.dtype, spec.roles, bool(config.run.fork_from))
        self._cost_s = _ASSUMED_LATENCY_S + self._bytes / _ASSUMED_BYTES_PER_S
        self._last_time = time.monotonic()
        self._unfinished: Path | None = None
        # One for all saves: glibc gives each new thread another heap, which stays as large as it has been.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoints")

    def due(self, step: int) -> bool:
        every, waited = self._config.checkpoint.every, time.monotonic() - self._last_time
        is_time = step % every == 0 if every else waited >= save_interval(self._cost_s * self._devices.workers.jobs)
        return is_time or _is_nth(step, self._config.checkpoint.keep_every) or bool(self._exports_at(step))

    def lacks_best(self, step: int) -> bool:
        """Whether this step is not saved, and its evaluation beats that of every step that is."""
        scores = self._devices.journal.scores
        if step <= self.last_step or not scores.is_ranked(step):  # Most steps, which then read no folder.
            return False
        return scores.beats(step, [*self._directory.checkpoint_steps(), self.last_step])

    async def save(self, trainer: Trainer, step: int) -> None:
        path = self._directory.checkpoint(step)
        await self.finish(block=True)
        self._cost_s = 0.0
        with self._timed():
            async with self._writing(path):
                folder = start_folder(path)
                state = {"step": step, "config": saved_values(self._config), "metrics": self._devices.journal.record}
                write_state(folder, state | {"rollout": self._rollout_state(), "facts": self._directory.facts})
                with explaining_disk_errors(path):
                    (folder / TRAINER_FOLDER).mkdir()
                await trainer.save_model(folder / TRAINER_FOLDER, background=self._config.checkpoint.background)
        self._unfinished, self.last_step, self._last_time = path, step, time.monotonic()
        # An export must not be ahead of the checkpoints. If it is cut short, the resume from this one writes it.
        await self.finish(block=bool(self._exports_at(step)) or not self._config.checkpoint.background)
        for export in self._exports_at(step):
            await self._export(trainer, step, export)

    async def complete_exports(self, trainer: Trainer, step: int) -> None:
        """For a job that starts from `step`."""
        for path in self._exports_at(step):
            if path == self._directory.result or not path.exists():
                await self._export(trainer, step, path)

    async def finish(self, *, block: bool) -> None:
        """Puts a written checkpoint in place. Old ones go only after that."""
        if not (path := self._unfinished):
            return
        with self._timed():
            async with self._writing(path):
                background = self._config.checkpoint.background
                if background and not all(await self._devices.ranks.all(SendingWorker.finish_save, block)):
                    return
                self._devices.journal.sync()
                await self._off_the_loop(seal, partial_name(path))
                await self._off_the_loop(commit_folder, path)
            self._unfinished = None
            log.info("Saved %s", path)
            await self._off_the_loop(self._prune)

    def _exports_at(self, step: int) -> list[Path]:
        paths = [self._directory.export(step)] if _is_nth(step, self._config.checkpoint.export_every) else []
        return [*paths, self._directory.result] if step == self._config.run.steps else paths

    async def _export(self, trainer: Trainer, step: int, path: Path) -> None:
        is_result = path == self._directory.result
        with self._devices.stopwatch.phase("save"):
            async with self._writing(path):
                await trainer.export_hf(start_folder(path))
                with explaining_disk_errors(path):
                    await self._off_the_loop(
                        adapt_chat_files, partial_name(path), self._devices.spec.model, self._config
                    )
                if is_result:
                    self._directory.note(hf_step=None)
                await self._off_the_loop(commit_folder, path)
            if is_result:
                await self._off_the_loop(lambda: self._directory.note(hf_step=step, hf_digest=weights_digest(path)))
            else:
                log.info("Exported %s", path)

    async def _off_the_loop(self, work: Callable[..., None], *args: Any) -> None:
        """Not on the loop's own threads, which plug-ins may have filled. A cancellation waits for the work."""
        done = self._thread.submit(work, *args)
        try:
            await asyncio.wrap_future(done)
        finally:
            wait([done])

    def _prune(self) -> None:
        steps = self._directory.checkpoint_steps()
        keep = {*steps[-self._config.checkpoint.keep :], *self._devices.journal.scores.best_steps(steps)}
        keep |= {step for step in steps if _is_nth(step, self._config.checkpoint.keep_every)}
        for step in set(steps) - keep:
            remove_folder(self._directory.checkpoint(step))

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            with self._devices.stopwatch.phase("save"):
                yield
        finally:
            self._cost_s += time.monotonic() - began

    @asynccontextmanager
    async def _writing(self, path: Path) -> AsyncIterator[None]:
        """A failed write gives its space back, and says so plainly if that was the cause."""
        try:
            yield
        except MilesError as error:
            self._unfinished, self.has_failed = None, True
            free = shutil.disk_usage(self._directory.path).free
            shutil.rmtree(partial_name(path), ignore_errors=True)
            if isinstance(error, WorkerError) and (free < 1 << 20 or "No space left" in str(error)):
                raise MilesError(
                    f"The disk is full, so {path} was not saved. Earlier checkpoints are whole. "
                    f"A checkpoint takes about {size(self._bytes)}: free that much, then resume."
                ) from None
            raise
