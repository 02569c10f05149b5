"""Gathers what a plan needs from outside the config: this machine, the cluster, and the run that is resumed."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from miles.cluster.connect import cluster_nodes
from miles.config.load import leaves
from miles.config.saving import saved_values
from miles.config.schema import Config
from miles.devices.host import resolve_device
from miles.errors import ConfigError, Problems
from miles.plan.cautions import fit_cautions, input_cautions
from miles.plan.fit import Fit
from miles.plan.plan import Plan, make_plan
from miles.resume.branch import compared_run
from miles.resume.changes import check_inputs, resumed_config
from miles.resume.rosters import held_out_before
from miles.rundir.directory import RunDirectory
from miles.rundir.state import TRAINER_FOLDER, find_checkpoint, read_state
from miles.sharing.joining import pool_nodes

log = logging.getLogger(__name__)


@asynccontextmanager
async def planned(
    config: Config,
    problems: Problems,
    *,
    training: bool = True,
    scored_run: RunDirectory | None = None,
    fit: Fit | None = None,
) -> AsyncIterator[Plan]:
    """A checked plan. If the config names a cluster, the driver stays joined to it, unless it is given its `fit`."""
    config = config.updated({"run.device": resolve_device(config.run.device)})
    directory = compared_run(config.run) if training else None
    held_out = None
    with problems.collect():
        if run := directory or scored_run:
            run.check_usable()
            config = resumed_config(run, config)
            held_out = held_out_before(run, config)
    if problems and config.cluster.address:  # Before waiting for a cluster.
        problems.raise_any()
    async with AsyncExitStack() as stack:
        nodes = None
        with problems.collect():
            if not fit:
                nodes = await stack.enter_async_context(cluster_nodes(config.cluster, config.run.device))
            if nodes and config.pool.is_used:
                pool, nodes = await pool_nodes(config, nodes)
                config = replace(config, pool=pool)
        plan = make_plan(config, nodes, problems, training=training, held_out=held_out, fit=fit)
        for caution in [*input_cautions(plan), *fit_cautions(plan.fit)]:
            log.warning("%s", caution)
        if training and config.run.fork_from:
            source = _checked_fork(config.run.fork_from, plan, directory)
            plan = replace(plan, config=plan.config.updated({"run.fork_from": source}))
        if directory:
            check_inputs(directory, plan)
        yield plan


def _checked_fork(source: str, plan: Plan, directory: RunDirectory | None) -> str:
    """The checkpoint that `source` means. A fork that has one of its own no longer needs it."""
    if directory and directory.checkpoint_steps():
        saved = directory.saved_recipe().get("run.fork_from") or ""
        if not (Path(saved).is_relative_to(source) or "${" in saved):
            raise ConfigError(f"run.fork_from starts a new run, and {directory.path} holds one. Name a new run.dir.")
        return source if "${" in saved else saved
    from miles.trainer.export import check_checkpoint

    checkpoint = find_checkpoint(source, "run.fork_from")
    parent = read_state(checkpoint)["config"]
    check_checkpoint(checkpoint / TRAINER_FOLDER, plan.model)
    if plan.model.adapter:  # Its numbers mean something only on one model, and at one scale.
        theirs, own = RunDirectory(checkpoint.parent.parent).relocated(parent), dict(leaves(saved_values(plan.config)))
        for key in "model.path", "model.revision", "lora.alpha", "lora.rslora":
            if own[key] != theirs[key]:
                raise ConfigError(
                    f"run.fork_from names an adapter that was trained with {key}={theirs[key]}. Set that."
                )
    return str(checkpoint)
