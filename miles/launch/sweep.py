"""`miles train --multirun`: checks every job of a sweep, and then runs each as a process of its own on one pool."""

import asyncio
import contextlib
import hashlib
import logging
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from miles.cluster.guard import die_with_parent
from miles.cluster.placement import Placement
from miles.cluster.signals import run_to_end, stop_signals
from miles.config.load import quoted_override
from miles.config.option import walk
from miles.config.schema import Config
from miles.config.sweep import expand
from miles.errors import ConfigError, Interrupted, MilesError, Problems
from miles.files import new_folder
from miles.launch.request import read_request
from miles.rundir.directory import RunDirectory
from miles.sharing.joining import devices_for, running_pool, using_pool
from miles.tracking.console import logging_to_terminal, write

log = logging.getLogger(__name__)

_POOL_LOG = "pool.log"  # Also what marks a folder as a sweep's.
_LONGEST_LINE = 64 << 20
# A job imports from the working folder if the sweep does.
_TRAIN = [sys.executable, *["-P"] * (os.getcwd() not in sys.path), "-m", "miles", "train"]


def sweep(recipe: str | None, overrides: Sequence[str]) -> None:
    with logging_to_terminal():
        run_to_end(_sweep(recipe, overrides))


async def _sweep(recipe: str | None, overrides: Sequence[str]) -> None:
    jobs = expand(overrides)
    first = read_request(recipe, next(iter(jobs.values())))
    folder = RunDirectory(first.config.run.dir).path if first.config.run.dir else None
    log.info("Checking the config, the model and the data of each job (%d)", len(jobs))
    if folder:
        _check_folder(folder)
    config, placements = await _check_jobs(recipe, jobs, folder, first.config.pool.name)
    folder = folder or new_folder(first.name).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _POOL_LOG).touch()
    except OSError as error:
        raise ConfigError(f"run.dir={folder} cannot be written ({error.strerror}). Name another folder.") from None
    log.info("Sweep folder: %s", folder)
    config = config.updated({"pool.name": first.config.pool.name or _pool_name(folder)})
    async with using_pool(config, devices_for(config, placements), folder) as (_, welcome):
        pool = running_pool(welcome)
        # More would only queue in the pool, each with a driver's memory.
        at_once = (pool.devices or 1) // min(len(each.devices) for each in placements) * pool.jobs_per_device
        words = {
            name: [*filter(None, [recipe]), *own, f"pool.devices={pool.devices}", *_own_words(folder / name, pool.name)]
            for name, own in jobs.items()
        }
        statuses = await _Launcher(at_once).run(words)
    _conclude(statuses, folder, _resume_command(recipe, overrides, folder))


def _own_words(folder: Path | None, pool: str | None) -> list[str]:
    return [f"pool.name={pool}", *([f"run.dir={folder}"] if folder else [])]


def _pool_name(folder: Path | None) -> str:
    """The same after a resume, so that jobs which are resumed one by one meet again."""
    return f"sweep-{hashlib.sha256(bytes(folder or Path())).hexdigest()[:6]}"


def _check_folder(folder: Path) -> None:
    if RunDirectory(folder).exists:
        raise ConfigError(f"run.dir={folder} holds a single run. Name a new folder for the sweep's runs.")
    if not (folder / _POOL_LOG).exists():
        RunDirectory(folder).check_usable()


async def _check_jobs(
    recipe: str | None, jobs: dict[str, list[str]], folder: Path | None, pool: str | None
) -> tuple[Config, list[Placement]]:
    """Raises every job's mistakes together. One that only some jobs have is given with their names."""
    from miles.launch.planning import planned

    found: dict[str, list[str]] = {}
    placements = []
    for name, own in jobs.items():
        request = read_request(recipe, [*own, *_own_words(folder and folder / name, pool or _pool_name(folder))])
        problems = Problems()
        with problems.collect():
            async with planned(request.config, request.problems) as plan:
                placements.append(plan.placement)
        for problem in problems:
            found.setdefault(problem, []).append(name)
    if found:
        raise ConfigError(
            *(text if len(names) == len(jobs) else f"In {', '.join(names)}: {text}" for text, names in found.items())
        )
    return plan.config, placements


class _Launcher:
    """The parent of a sweep's jobs, which die with it. It passes signals to them, and their lines to the terminal."""

    def __init__(self, at_once: int) -> None:
        self._places = asyncio.Semaphore(at_once)
        self._running: set[asyncio.subprocess.Process] = set()
        self._is_stopping = False

    async def run(self, jobs: dict[str, list[str]]) -> dict[str, int]:
        loop, width = asyncio.get_running_loop(), max(map(len, jobs))
        numbers = stop_signals()
        for number in numbers:
            loop.add_signal_handler(number, self._pass_on, number)
        try:
            statuses = await asyncio.gather(*(self._run(name.ljust(width), words) for name, words in jobs.items()))
        finally:
            for number in numbers:
                loop.remove_signal_handler(number)
        return dict(zip(jobs, statuses, strict=True))

    def _pass_on(self, number: int) -> None:
        self._is_stopping = True
        for process in self._running:
            with contextlib.suppress(ProcessLookupError):
                process.send_signal(number)

    async def _run(self, label: str, words: list[str]) -> int:
        async with self._places:
            if self._is_stopping:
                return Interrupted.exit_status
            process = await asyncio.create_subprocess_exec(
                *_TRAIN,
                *words,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                limit=_LONGEST_LINE,
                start_new_session=True,  # Or a Ctrl-C would reach it twice.
                preexec_fn=die_with_parent,
            )
            self._running.add(process)
            assert process.stdout and process.stderr
            await asyncio.gather(_relay(process.stdout, label, False), _relay(process.stderr, label, True))
            status = await process.wait()
            self._running.remove(process)
        # A job that is signalled before it listens has nothing to save.
        return Interrupted.exit_status if self._is_stopping and -status in stop_signals() else status


async def _relay(lines: asyncio.StreamReader, label: str, is_error: bool) -> None:
    async for line in lines:
        write(f"{label} | {line.decode(errors='replace').rstrip()}\n", error=is_error)


def _conclude(statuses: dict[str, int], folder: Path, resume: str) -> None:
    if not any(statuses.values()):
        log.info("Every job has finished.")
        return
    words = {0: "finished", Interrupted.exit_status: "stopped"}
    lines = [
        f"{name}: {words.get(status) or (f'failed with status {status}' if status > 0 else 'was killed')}"
        + f", and goes on from step {RunDirectory(folder / name).last_step}" * bool(status)
        for name, status in statuses.items()
    ]
    kind = Interrupted if set(statuses.values()) <= words.keys() else MilesError
    raise kind("\n".join([*lines, f"Resume with: {resume}"]))


def _resume_command(recipe: str | None, overrides: Sequence[str], folder: Path) -> str:
    secret = {key for key, field, _ in walk(Config()) if field.metadata["secret"]}
    pairs = [(text.partition("=")[0], text) for text in overrides]
    words = [f"{key}=..." if key.lstrip("+") in secret else text for key, text in pairs if key != "run.dir"]
    command = shlex.join(["miles", "train", "--multirun", *filter(None, [recipe]), *words])
    return f"{command} {quoted_override('run.dir', str(folder))}"
