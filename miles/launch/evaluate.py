"""Evaluates a model on its own, with engines and no trainer."""

import logging
from pathlib import Path

from miles.engine.engine import Engine
from miles.files import write_parts
from miles.job.evaluation import describe_evaluation
from miles.job.workers import holding_devices, make_pool, make_sampler, running_agent
from miles.plan.plan import Plan
from miles.rollout.evaluation import evaluate
from miles.rollout.sampler import Sampler
from miles.rundir.journal import sample_lines
from miles.sharing.lease import make_lease
from miles.tracking.stopwatch import Stopwatch
from miles.weights.transports.disk import load_folder
from miles.weights.update import Update
from miles.weights.weight_set import WeightSet

log = logging.getLogger(__name__)


async def score(plan: Plan, version: int, folder: Path) -> dict[str, float]:
    """The engines read the model from its folder, and serve it as `version`. Logs and samples go to `folder`."""
    config = plan.config
    plan.fetch_weights()
    log.info("Starting the engines")
    holding = holding_devices(plan, folder, folder)
    async with plan.grader, holding as cluster, running_agent(plan, cluster, folder, folder):
        pool = make_pool(plan, cluster, folder, version)

        async def confirm(engine: Engine) -> None:
            engine.alive, engine.version = True, int((await engine.client.info())["weight_version"])
            await pool.open([engine])

        async def reload(engine: Engine) -> None:
            weights = WeightSet.whole(plan.model, plan.engine_spec.dtype)
            update = Update(engine, weights, version)
            await load_folder(update, plan.model.folder, weights.names)
            await update.confirm(None)

        lease = make_lease(cluster, pool, reload, Stopwatch(), config.pool.timeout_s)
        async with lease.kept():
            try:
                await pool.start(confirm)
                with lease.generating(evaluation=True):
                    return await _evaluate_all(plan, make_sampler(plan, pool), version, folder)
            finally:
                await pool.stop()


async def _evaluate_all(plan: Plan, sampler: Sampler, version: int, folder: Path) -> dict[str, float]:
    results: dict[str, float] = {}
    for each in plan.prompts.evaluation:
        groups, metrics = await evaluate(each, sampler, version, plan.config.rollout.max_failure_rate)
        write_parts(folder / f"{each.name}.jsonl", sample_lines(groups))
        log.info("%s", describe_evaluation(each.name, metrics))
        results |= metrics
    return results
