"""When a run evaluates."""

import logging

from miles.job.workers import Workers
from miles.plan.plan import Plan
from miles.rollout.evaluation import evaluate
from miles.rollout.sampler import Sampler
from miles.rundir.journal import Journal
from miles.sample import Group
from miles.tracking.console import status
from miles.tracking.scores import BASELINE, EVAL, rewards_in

log = logging.getLogger(__name__)

_CHANGE = f"{BASELINE}/change"  # The number, from 1, of the change that a baseline follows.


class Evaluation:
    """Evaluates a job's sets when that is due, and records their scores.

    At the step of a change, the evaluation is the baseline for what follows, and leaves the earlier one alone.
    """

    def __init__(self, plan: Plan, sampler: Sampler, workers: Workers, journal: Journal) -> None:
        self._config, self._sets = plan.config, plan.prompts.evaluation
        self._sampler, self._workers, self._journal = sampler, workers, journal

    def due(self, step: int) -> bool:
        record, changed_at = self._journal.record, self._journal.changed_at
        if step in changed_at:
            return bool(self._sets) and record.get(_CHANGE) != len(changed_at)
        is_time = step % self._config.eval.every == 0 or step == self._config.run.steps
        return is_time and any(each.name not in rewards_in(record, EVAL) for each in self._sets)

    async def run(self, version: int) -> None:
        is_baseline = version in self._journal.changed_at
        with self._workers.stopwatch.phase("eval"):
            results = {}
            for each in self._sets:
                status(f"        evaluating {len(each.prompts)} prompts of {each.name}")
                results[each.name] = await evaluate(each, self._sampler, version, self._config.rollout.max_failure_rate)
                description = describe_evaluation(each.name, results[each.name][1])
                log.info("step %d: %s%s", version, "new baseline, " * is_baseline, description)
            self._record(results, is_baseline)  # Only all sets together can be ranked against another step's.
            # What is cached changes how sums round, and training must not depend on whether it was evaluated.
            await self._workers.flush_caches()

    def _record(self, results: dict[str, tuple[list[Group], dict[str, float]]], is_baseline: bool) -> None:
        journal = self._journal
        for key in [key for key in journal.record if key.startswith(f"{BASELINE}/")]:  # From before another change.
            del journal.record[key]
        for name, (groups, metrics) in results.items():
            if is_baseline:
                journal.add_evaluation(name, groups, metrics, BASELINE)
            if not (is_baseline and journal.scores.has_evaluated(name)):
                journal.add_evaluation(name, groups, metrics)
        journal.record |= {_CHANGE: len(journal.changed_at)} if is_baseline else {}
        journal.scores.add(journal.record)


def describe_evaluation(name: str, metrics: dict[str, float]) -> str:
    own = {key.removeprefix(f"eval/{name}/"): value for key, value in metrics.items()}
    passes = "".join(f", {key} {value:.3f}" for key, value in own.items() if key.startswith("pass@"))
    failed = f" ({own['failed']} failed, and count as wrong)" if own["failed"] else ""
    return f"{name} reward {own['reward']:.3f}{passes} over {own['samples']} samples{failed}"
