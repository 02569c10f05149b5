"""`miles train --multirun`: checks every job of a sweep, and then runs each as a process of its own.

They share one base if they are adapters that can. Otherwise they take turns on one pool.
"""

import contextlib
import hashlib
import logging
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path

from miles.cluster.connect import cluster_nodes
from miles.cluster.placement import Placement
from miles.cluster.signals import run_to_end
from miles.config.load import quoted_override
from miles.config.option import walk
from miles.config.schema import Config
from miles.config.sweep import expand
from miles.errors import ConfigError, Interrupted, MilesError, Problems
from miles.files import new_folder
from miles.job.parts import announce_devices, holding_devices
from miles.job.preflight import check_nodes
from miles.launch.launcher import Launcher, forking
from miles.launch.planning import planned
from miles.launch.request import read_request
from miles.launch.train import train
from miles.plan.company import CannotShare, Member, check_can_share, shared_plan
from miles.plan.plan import Plan
from miles.rundir.directory import RunDirectory
from miles.shared_base.server import Server
from miles.sharing.joining import devices_for, running_pool, using_pool
from miles.tracking.console import logging_to_file, logging_to_terminal

log = logging.getLogger(__name__)

_POOL_LOG = "pool.log"  # Also what marks a folder as a sweep's.

_Jobs = dict[str, list[str]]  # Each one's overrides, by its name.


def sweep(recipe: str | None, overrides: Sequence[str]) -> None:
    jobs = expand(overrides)
    with forking(jobs, lambda words, base: train(recipe, words, base=base)) as launcher, logging_to_terminal():
        run_to_end(_sweep(recipe, overrides, jobs, launcher))


async def _sweep(recipe: str | None, overrides: Sequence[str], jobs: _Jobs, launcher: Launcher) -> None:
    first = read_request(recipe, next(iter(jobs.values())))
    folder = RunDirectory(first.config.run.dir).path if first.config.run.dir else None
    log.info("Checking the config, the model and the data of each job (%d)", len(jobs))
    if folder:
        _check_folder(folder)
    if shared := await _plan_shared_base(recipe, jobs, folder):
        folder = _make_folder(folder, first.name)
        statuses = await _run_on_base(launcher, jobs, folder, *shared)
    else:
        plan, members = await _check_jobs(recipe, jobs, folder, first.config.pool.name or _pool_name(folder))
        folder = _make_folder(folder, first.name)
        config = plan.config.updated({"pool.name": first.config.pool.name or _pool_name(folder)})
        statuses = await _run_in_pool(launcher, jobs, folder, config, [each.fit.placement for each in members.values()])
    _conclude(statuses, folder, _resume_command(recipe, overrides, folder))


def _make_folder(folder: Path | None, name: str) -> Path:
    folder = folder or new_folder(name).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _POOL_LOG).touch()
    except OSError as error:
        raise ConfigError(f"run.dir={folder} cannot be written ({error.strerror}). Name another folder.") from None
    log.info("Sweep folder: %s", folder)
    return folder


async def _plan_shared_base(
    recipe: str | None, jobs: _Jobs, folder: Path | None
) -> tuple[Plan, dict[str, Member]] | None:
    configs = [
        read_request(recipe, [*own, *_own_words(folder and folder / name, None)]).config for name, own in jobs.items()
    ]
    if len(jobs) < 2 or not any(each.lora.rank or each.lora.path for each in configs):
        return None
    try:
        check_can_share(configs)
        any_plan, members = await _check_jobs(recipe, jobs, folder, None)
        return shared_plan(list(members.values()), any_plan), members
    except CannotShare as reason:
        log.info("Each job has a trainer and engines of its own, because %s.", reason)
        return None


async def _run_on_base(
    launcher: Launcher, jobs: _Jobs, folder: Path, plan: Plan, members: dict[str, Member]
) -> dict[str, int]:
    config, logs = plan.config, folder / "logs"
    logs.mkdir(exist_ok=True)
    log.info("The adapters share one base, %d at a time. Its logs: %s", plan.fit.adapter_slots, logs)
    plan.fetch_weights()
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(logging_to_file(folder / _POOL_LOG))
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="scratch-", dir=folder)))
        announce_devices(config)
        await stack.enter_async_context(cluster_nodes(config.cluster, config.run.device))
        cluster = await stack.enter_async_context(holding_devices(plan, folder, logs))
        await check_nodes(plan, cluster, scratch)
        server = Server(plan, cluster, logs, scratch)
        stack.push_async_callback(server.stop)
        words = {name: [*own, *_own_words(folder / name, None)] for name, own in jobs.items()}
        return await launcher.run(
            words, plan.fit.adapter_slots, lambda name: server.serving(members[name].fit_within(plan.fit))
        )


async def _run_in_pool(
    launcher: Launcher, jobs: _Jobs, folder: Path, config: Config, placements: list[Placement]
) -> dict[str, int]:
    async with using_pool(config, devices_for(config, placements), folder) as (_, welcome):
        pool = running_pool(welcome)
        # More would only queue in the pool, each with a driver's memory.
        at_once = (pool.devices or 1) // min(len(each.devices) for each in placements) * pool.jobs_per_device
        words = {
            name: [*own, f"pool.devices={pool.devices}", *_own_words(folder / name, pool.name)]
            for name, own in jobs.items()
        }
        return await launcher.run(words, at_once)


def _own_words(folder: Path | None, pool: str | None) -> list[str]:
    return [*([f"pool.name={pool}"] if pool else []), *([f"run.dir={folder}"] if folder else [])]


def _pool_name(folder: Path | None) -> str:
    """The same after a resume, so that jobs which are resumed one by one meet again."""
    return f"sweep-{hashlib.sha256(bytes(folder or Path())).hexdigest()[:6]}"


def _check_folder(folder: Path) -> None:
    if RunDirectory(folder).exists:
        raise ConfigError(f"run.dir={folder} holds a single run. Name a new folder for the sweep's runs.")
    if not (folder / _POOL_LOG).exists():
        RunDirectory(folder).check_usable()


async def _check_jobs(
    recipe: str | None, jobs: _Jobs, folder: Path | None, pool: str | None
) -> tuple[Plan, dict[str, Member]]:
    """Raises every job's mistakes together. One that only some jobs have is given with their names."""
    found: dict[str, list[str]] = {}
    members = {}
    for name, own in jobs.items():
        request = read_request(recipe, [*own, *_own_words(folder and folder / name, pool)])
        problems = Problems()
        with problems.collect():
            async with planned(request.config, request.problems) as plan:
                members[name] = Member(plan.config, plan.model, plan.fit)
        for problem in problems:
            found.setdefault(problem, []).append(name)
    if found:
        raise ConfigError(
            *(text if len(names) == len(jobs) else f"In {', '.join(names)}: {text}" for text, names in found.items())
        )
    return plan, members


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
