"""Evaluates a model on its own, with engines and no trainer."""

import logging
from pathlib import Path

from miles.cluster.connect import hold_devices
from miles.engine.engine import Engine
from miles.rollout.evaluation import evaluate
from miles.run.evaluation import describe_evaluation
from miles.run.files import write_text
from miles.run.journal import sample_lines
from miles.run.plan import Plan
from miles.run.workers import make_player, make_pool, running_agent

log = logging.getLogger(__name__)


async def score(plan: Plan, version: int, folder: Path) -> dict[str, float]:
    """The engines read the model from its folder, and serve it as `version`. Logs and samples go to `folder`."""
    config = plan.config
    results: dict[str, float] = {}
    plan.fetch_weights()
    log.info("Starting the engines")
    async with (
        plan.grader,
        hold_devices(config.cluster, plan.placement, config.run.device, folder) as cluster,
        running_agent(plan, cluster, folder, folder),
    ):
        pool = make_pool(plan, cluster, folder, version)

        async def confirm(engine: Engine) -> None:
            engine.alive, engine.version = True, int((await engine.client.info())["weight_version"])
            await pool.open([engine])

        try:
            await pool.start(confirm)
            for each in plan.prompts.evaluation:
                groups, metrics = await evaluate(each, make_player(plan, pool), version, config.reward.max_failure_rate)
                write_text(folder / f"{each.name}.jsonl", sample_lines(groups))
                log.info("%s", describe_evaluation(each.name, metrics))
                results |= metrics
        finally:
            await pool.stop()
    return results
