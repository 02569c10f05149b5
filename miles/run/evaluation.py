"""When a run evaluates."""

import logging

from miles.engine.pool import EnginePool
from miles.rollout.episodes import Player
from miles.rollout.evaluation import evaluate
from miles.run.journal import Journal
from miles.run.plan import Plan
from miles.tracking.console import status
from miles.tracking.stopwatch import Stopwatch

log = logging.getLogger(__name__)


class Evaluation:
    def __init__(self, plan: Plan, player: Player, pool: EnginePool, journal: Journal, stopwatch: Stopwatch) -> None:
        self._config, self._sets = plan.config, plan.prompts.evaluation
        self._player, self._pool, self._journal, self._stopwatch = player, pool, journal, stopwatch

    def due(self, step: int) -> bool:
        is_time = step % self._config.eval.every == 0 or step == self._config.run.steps
        return is_time and any(each.name not in self._journal.evaluations.get(step, {}) for each in self._sets)

    async def run(self, version: int) -> None:
        with self._stopwatch.phase("eval"):
            for each in self._sets:
                status(f"        evaluating {len(each.prompts)} prompts of {each.name}")
                groups, metrics = await evaluate(each, self._player, version, self._config.rollout.max_failure_rate)
                self._journal.add_evaluation(each.name, groups, metrics)
                log.info("step %d: %s", version, describe_evaluation(each.name, metrics))
            # What is cached changes how sums round, and training must not depend on whether it was evaluated.
            await self._pool.flush_caches()


def describe_evaluation(name: str, metrics: dict[str, float]) -> str:
    own = {key.removeprefix(f"eval/{name}/"): value for key, value in metrics.items()}
    passes = "".join(f", {key} {value:.3f}" for key, value in own.items() if key.startswith("pass@"))
    failed = f" ({own['failed']} more failed)" if own["failed"] else ""
    return f"{name} reward {own['reward']:.3f}{passes} over {own['samples']} samples{failed}"
