"""When a run evaluates."""

import logging
from collections.abc import Mapping

from miles.job.validation import Result
from miles.job.workers import Workers
from miles.plan.plan import Plan
from miles.rollout.eval_figures import row_scores
from miles.rollout.evaluation import EvalSet, evaluate
from miles.rollout.sampler import Sampler
from miles.rundir.journal import Journal
from miles.tracking.console import status
from miles.tracking.scores import BASELINE, EVAL, sets_in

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
        return is_time and any(each.name not in sets_in(record, EVAL) for each in self._sets)

    async def run(self, version: int, losses: Mapping[str, Result] | None = None) -> None:
        """`losses` are the results of the sets that the trainer has scored."""
        is_baseline = version in self._journal.changed_at
        with self._workers.stopwatch.phase("eval"):
            results, failure_rate = dict(losses or {}), self._config.rollout.max_failure_rate
            for each in self._sets:
                if not each.by_loss:
                    status(f"        evaluating {len(each.prompts)} prompts of {each.name}")
                    results[each.name] = await score_replies(each, self._sampler, version, failure_rate)
                description = describe_evaluation(each.name, results[each.name].metrics)
                log.info("step %d: %s%s", version, "new baseline, " * is_baseline, description)
            self._record(results, is_baseline)  # Only all sets together can be ranked against another step's.
            # What is cached changes how sums round, and training must not depend on whether it was evaluated.
            await self._workers.flush_caches()

    def _record(self, results: dict[str, Result], is_baseline: bool) -> None:
        journal = self._journal
        for key in [key for key in journal.record if key.startswith(f"{BASELINE}/")]:  # From before another change.
            del journal.record[key]
        for name, each in results.items():
            if is_baseline:
                journal.add_evaluation(name, each.groups, each.metrics, each.rows, BASELINE)
            if not (is_baseline and journal.scores.has_evaluated(name)):
                journal.add_evaluation(name, each.groups, each.metrics, each.rows)
        journal.record |= {_CHANGE: len(journal.changed_at)} if is_baseline else {}
        journal.scores.add(journal.record)


async def score_replies(eval_set: EvalSet, sampler: Sampler, version: int, max_failure_rate: float) -> Result:
    groups, metrics = await evaluate(eval_set, sampler, version, max_failure_rate)
    return Result(groups, metrics, row_scores(groups, eval_set.digests))


def describe_evaluation(name: str, metrics: dict[str, float]) -> str:
    own = {key.removeprefix(f"eval/{name}/"): value for key, value in metrics.items()}
    if "loss" in own:
        return f"{name} {_figure(own, 'loss')} over {own['tokens']} tokens of {own['samples']} conversations"
    passes = "".join(f", {_figure(own, key)}" for key in own if key.startswith("pass@") and key[-1].isdigit())
    failed = f" ({own['failed']} failed, and count as wrong)" if own["failed"] else ""
    return f"{name} {_figure(own, 'reward')}{passes} over {own['samples']} samples{failed}"


def _figure(figures: Mapping[str, float], key: str) -> str:
    stderr = figures.get(f"{key}_stderr")
    return f"{key} {figures[key]:.3f}" + ("" if stderr is None else f" +/- {stderr:.3f}")
