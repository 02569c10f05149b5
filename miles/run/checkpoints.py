"""When to save, and making a checkpoint appear whole or not at all."""

import asyncio
import json
import logging
import shutil
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from miles.config.load import saved_values
from miles.config.schema import Config
from miles.errors import ConfigError, MilesError, WorkerError
from miles.files import commit_folder, partial_name, remove_folder, start_folder, write_text
from miles.run.bracket import Devices, Trainer
from miles.run.directory import CHECKPOINT_STATE, FORMAT, RunDirectory, read_versioned
from miles.tracking.console import size
from miles.trainer import checkpoint_bytes
from miles.weights.sender import SendingWorker

log = logging.getLogger(__name__)

TRAINER_FOLDER = "trainer"
_DEFAULT_INTERVAL_S = 30 * 60


def find_checkpoint(path: str | Path, key: str) -> Path:
    """A checkpoint's folder, or the newest checkpoint of a run's folder."""
    run = RunDirectory(path)
    if (run.path / CHECKPOINT_STATE).exists():
        return run.path
    if steps := run.checkpoint_steps():
        return run.checkpoint(steps[-1])
    raise ConfigError(f"{key}: {path} is neither a checkpoint nor a run that has one. Name RUN/checkpoints/step_N.")


def read_state(checkpoint: Path) -> dict[str, Any]:
    """Its `step`, the run's `config`, the `rollout`'s state and the step's `metrics`."""
    return read_versioned(checkpoint / CHECKPOINT_STATE)


async def _off_the_loop(work: Callable[..., None], *args: Any) -> None:
    """Not on the loop's own threads, which plug-ins may have filled."""
    with ThreadPoolExecutor(1) as thread:
        await asyncio.wrap_future(thread.submit(work, *args))


class Checkpoints:
    def __init__(
        self, config: Config, directory: RunDirectory, devices: Devices, rollout_state: Callable[[], dict[str, Any]]
    ) -> None:
        self._config, self._directory, self._devices, self._rollout_state = config, directory, devices, rollout_state
        self.last_step = directory.last_step
        self._last_time = time.monotonic()
        self._unfinished: Path | None = None

    def due(self, step: int) -> bool:
        every = self._config.checkpoint.every
        is_time = step % every == 0 if every else time.monotonic() - self._last_time >= _DEFAULT_INTERVAL_S
        return is_time or step == self._config.run.steps

    async def save(self, trainer: Trainer, step: int) -> None:
        devices, path = self._devices, self._directory.checkpoint(step)
        await self.finish(block=True)
        with devices.stopwatch.phase("save"):
            async with self._writing(path):
                folder = start_folder(path)
                state = {"format": FORMAT, "step": step, "config": saved_values(self._config)}
                state |= {"metrics": devices.journal.record, "rollout": self._rollout_state()}
                write_text(folder / CHECKPOINT_STATE, json.dumps(state, default=str))
                (folder / TRAINER_FOLDER).mkdir()
                await trainer.save_model(folder / TRAINER_FOLDER, background=self._config.checkpoint.background)
        self._unfinished, self.last_step, self._last_time = path, step, time.monotonic()
        is_last = step == self._config.run.steps  # The export must not be ahead of the checkpoints.
        await self.finish(block=is_last or not self._config.checkpoint.background)
        if is_last:
            await self.export(trainer, step)

    async def finish(self, *, block: bool) -> None:
        """Puts a written checkpoint in place. Old ones go only after that."""
        if not (path := self._unfinished):
            return
        with self._devices.stopwatch.phase("save"):
            async with self._writing(path):
                background = self._config.checkpoint.background
                if background and not all(await self._devices.ranks.all(SendingWorker.finish_save, block)):
                    return
                self._devices.journal.sync()
                await _off_the_loop(commit_folder, path)
            self._unfinished = None
            log.info("Saved %s", path)
            await _off_the_loop(self._prune)

    async def export(self, trainer: Trainer, step: int) -> None:
        path = self._directory.hf
        with self._devices.stopwatch.phase("save"):
            async with self._writing(path):
                await trainer.export_hf(start_folder(path))
                self._directory.note(hf_step=None)
                await _off_the_loop(commit_folder, path)
            self._directory.note(hf_step=step)

    def _prune(self) -> None:
        steps = self._directory.checkpoint_steps()
        keep = {*steps[-self._config.checkpoint.keep :], self._devices.journal.best_step(steps)}
        for step in set(steps) - keep:
            remove_folder(self._directory.checkpoint(step))

    @asynccontextmanager
    async def _writing(self, path: Path) -> AsyncIterator[None]:
        """A failed write gives its space back, and says so plainly if that was the cause."""
        try:
            yield
        except MilesError as error:
            self._unfinished = None
            free = shutil.disk_usage(self._directory.path).free
            shutil.rmtree(partial_name(path), ignore_errors=True)
            if isinstance(error, WorkerError) and (free < 1 << 20 or "No space left" in str(error)):
                spec = self._devices.spec
                needed = checkpoint_bytes(spec.model, spec.dtype, spec.algorithm, bool(self._config.run.fork_from))
                raise MilesError(
                    f"The disk is full, so {path} was not saved. Earlier checkpoints are whole. "
                    f"A checkpoint takes about {size(needed)}: free that much, then resume."
                ) from None
            raise
