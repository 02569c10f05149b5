"""A training run from its config to its summary: the checks, the folder, the cluster, and restarts."""

import asyncio
import functools
import logging
import shutil
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from miles import loop
from miles.cluster.base import Cluster, InProcessCluster
from miles.cluster.signals import Stop, run_to_end
from miles.config.schema import Config
from miles.errors import ConfigError, DamagedCheckpoint, Interrupted, MilesError, Problems
from miles.files import new_folder
from miles.job.parts import announce_devices, holding_devices, running_agent
from miles.job.preflight import check_nodes
from miles.job.wiring import Job
from miles.job.workers import OwnWorkers, Workers
from miles.launch.planning import planned
from miles.launch.request import Recipe, read_request
from miles.objects.expiry import hold_objects
from miles.plan.describe import describe_layout
from miles.plan.fit import as_overrides
from miles.plan.plan import Plan
from miles.plan.sources import evaluation_sets
from miles.resume.branch import Branch
from miles.resume.changes import adopt
from miles.resume.identity import weights_digest
from miles.rundir.directory import RunDirectory
from miles.rundir.journal import read_records
from miles.rundir.state import read_state
from miles.rundir.summary import how_to_resume, resume_command, summarize
from miles.shared_base.client import Client, SharedWorkers, joining_sweep
from miles.stored import DepotLost
from miles.tracking.console import logging_to_file, logging_to_terminal, size
from miles.tracking.diagnosis import warn_of_findings
from miles.tracking.scores import BASELINE, EVAL, sets_in
from miles.tracking.stalls import naming_stalls
from miles.trainer import Layout, checkpoint_bytes
from miles.trainer.group import TrainerLost

log = logging.getLogger(__name__)


def train(
    recipe: Recipe,
    overrides: Sequence[str],
    *,
    quiet: bool = False,
    began: float | None = None,
    base: socket.socket | None = None,
) -> Path:
    """Returns the run's folder. `time/startup` counts from `began`, or from now. `base` leads to a shared base."""
    began = began or time.time()
    with logging_to_terminal(quiet):
        request = read_request(recipe, overrides)
        return run_to_end(_train(request.config, request.problems, request.name, began, base))


async def _train(config: Config, problems: Problems, name: str, began: float, base: socket.socket | None) -> Path:
    log.info("Checking the config, the model and the data")
    if config.run.dir and (directory := RunDirectory(config.run.dir)).exists:
        with directory.owned():  # First, or a plan would blame the memory that a live owner takes.
            # Its cluster may be gone. On one machine, the plan is made anyway, to compare the inputs with the run's.
            if config.cluster.address and not (problems or config.data.epochs) and _has_finished(config, directory):
                return directory.path
    async with joining_sweep(base) as sweep, planned(config, problems, fit=sweep.fit if sweep else None) as plan:
        config = plan.config
        if config.run.dir and _has_finished(config, directory := RunDirectory(config.run.dir)):
            return directory.path
        await plan.try_environment()
        plan.fetch_weights()
        directory = RunDirectory(config.run.dir or new_folder(name))
        with directory.owned():
            if branch := Branch.asked_for(config.run):
                branch.make()
            directory.check_can_go_on(config.run.steps)
            _find_whole_checkpoint(directory)
            adopt(directory, plan)
            hold_objects(directory.path)
            with logging_to_file(directory.logs / "driver.log"):
                await _run_and_explain(plan, directory, began, sweep)
            summarize(directory)
    return directory.path


def _has_finished(config: Config, directory: RunDirectory) -> bool:
    """Whether the last step is exported, recorded and evaluated. If so, tells the user."""
    steps, records = config.run.steps, read_records(directory.metrics)
    if (
        directory.facts.get("hf_step") != steps
        or not directory.result.exists()
        or not records
        or records[-1]["step"] != steps
    ):
        return False
    evaluated = sets_in(records[-1], EVAL) | sets_in(records[-1], BASELINE)
    unevaluated = evaluation_sets(config).keys() - evaluated
    if not unevaluated:
        if (digest := directory.facts.get("hf_digest")) and digest != weights_digest(directory.result):
            raise ConfigError(
                f"The weights in {directory.result} are not as they were written. "
                "Move that folder away, and this command exports it again from the checkpoint."
            )
        log.info("This run has finished. To train it further, raise run.steps.")
        summarize(directory)
    return not unevaluated


async def _run_and_explain(plan: Plan, directory: RunDirectory, began: float, sweep: Client | None) -> None:
    config, stop = plan.config, Stop(plan.config.run.grace_s)
    log.info("Run folder: %s", directory.path)
    if config.run.device == "cuda" or plan.fit.layout != Layout():
        chosen = f" (chosen by the plan: {as_overrides(plan.fit.chosen)})" * bool(plan.fit.chosen)
        log.info("Layout: %s%s", describe_layout(plan), chosen)
    needed = checkpoint_bytes(plan.model, config.model.dtype or "", plan.roles, bool(config.run.fork_from))
    if (free := shutil.disk_usage(directory.path).free) < needed:
        log.warning("A checkpoint takes %s, and the run's disk has %s free.", size(needed), size(free))
    try:
        with stop.listening(), naming_stalls(config.reward.timeout_s):
            async with AsyncExitStack() as stack:
                await stop.within_grace(stack.enter_async_context(plan.grader), at_once=True)
                if sweep:  # Only an agent's runner is started here.
                    cluster: Cluster = InProcessCluster(plan.placement)
                    workers: Callable[[], Workers] = functools.partial(SharedWorkers, plan, directory, sweep)
                else:
                    announce_devices(config)
                    holding = holding_devices(plan, directory.path, directory.logs)
                    cluster = await stop.within_grace(stack.enter_async_context(holding), at_once=True)
                    await check_nodes(plan, cluster, directory.scratch)
                    workers = functools.partial(OwnWorkers, plan, directory, cluster)
                agent = running_agent(plan, cluster, directory.path, directory.logs)
                await stop.within_grace(stack.enter_async_context(agent), at_once=True)
                await _run_with_restarts(plan, workers, directory, stop, began)
    except (Exception, asyncio.CancelledError) as error:
        log.debug("The run ended early.", exc_info=True)
        if not isinstance(error, ConfigError):
            warn_of_findings(directory.path)
            if not isinstance(error, Interrupted):
                error.add_note(f"Logs: {directory.logs}")
            error.add_note(how_to_resume(directory, resume_command(config, directory)))
        raise


async def _run_with_restarts(
    plan: Plan, workers: Callable[[], Workers], directory: RunDirectory, stop: Stop, began: float
) -> None:
    limit, restarts, reached = plan.config.run.max_restarts, 0, 0
    while True:
        try:
            return await loop.run(Job(plan, workers(), directory, stop, began))
        except DamagedCheckpoint as error:
            _fall_back(directory, error)
            _find_whole_checkpoint(directory)
        except (TrainerLost, DepotLost) as error:
            if stop.signal:
                raise MilesError(f"{error}\nThe run was stopping on {stop.signal}, and could not save.") from None
            step = directory.last_step
            restarts, reached = 1 if step > reached else restarts + 1, step
            if restarts > limit:
                raise MilesError(f"{error}\nThe trainer has used up run.max_restarts={limit}.") from None
            log.warning("%s\nStarting again from step %d (restart %d of %d).", error, step, restarts, limit)
            began = time.time()


def _find_whole_checkpoint(directory: RunDirectory) -> None:
    """Damage inside the tensors shows only as the ranks read them."""
    while step := directory.last_step:
        try:
            read_state(directory.checkpoint(step))
            return
        except DamagedCheckpoint as error:
            _fall_back(directory, error)


def _fall_back(directory: RunDirectory, error: DamagedCheckpoint) -> None:
    """The only checkpoint stays where it is: without it the run would start over, and replace its results."""
    if len(steps := directory.checkpoint_steps()) < 2:
        fix = "The run has no earlier one. Restore it, or name a new run.dir." if steps else "Fork from another one."
        raise DamagedCheckpoint(f"{error} {fix}") from None
    log.warning("%s\nIt is kept as %s. Going back to step %d.", error, directory.set_aside(steps[-1]), steps[-2])
