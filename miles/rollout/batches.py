"""A run's source of batches: the rollout function, held to the promises whoever wrote it."""

import asyncio
import collections
import logging
from dataclasses import dataclass
from typing import Any

from miles.cluster.handle import gather
from miles.config.schema import RolloutConfig
from miles.data import PromptOrder
from miles.errors import MilesError
from miles.rollout.by_source import source_metrics
from miles.rollout.checks import check_groups
from miles.rollout.context import RolloutContext
from miles.rollout.dispatcher import Dispatcher
from miles.rollout.hooks import AllHooks
from miles.rollout.ledger import TALLY, Outcome
from miles.rollout.pacing import Pace, batches_ahead
from miles.rollout.plugins import RolloutPlugins
from miles.rollout.sampler import Sampler
from miles.rollout.summary import batch_metrics, scored_metrics, staleness
from miles.rollout.variance import Passing, variance_metrics
from miles.sample import UNRUNNABLE, Group, Sample, Status, broke_reward, copy_of

log = logging.getLogger(__name__)

_FAILURE_WINDOW = 32
_DROPPED_BATCHES = 16
_LEFT_OUT = "A sample failed and is left out. rollout/failed counts these."
_PENALIZED = "A reply broke the reward, and gets the worst score. rollout/penalized counts these."
_FLAT_STEPS = (1, 10, 100)  # Steps in a row without a gradient that get a warning.


@dataclass(frozen=True)
class Batch:
    """A step's scored groups, and what became of all prompts since the step before."""

    step: int
    groups: list[Group]
    ledger_entries: list[dict[str, Any]]
    metrics: dict[str, float]


def group_of(number: int, prompt: Sample, size: int) -> Group:
    group = Group(number, [copy_of(prompt) for _ in range(size)])
    for index, sample in enumerate(group.samples):
        sample.index = index
    return group


class BatchSource:
    """Gives each step its groups, through a rollout function. Its `dispatcher` has what a checkpoint must keep."""

    def __init__(
        self,
        config: RolloutConfig,
        total_steps: int,
        order: PromptOrder,
        sampler: Sampler,
        plugins: RolloutPlugins,
        hooks: AllHooks,
        needs_variance: bool = True,
        passing: Passing | None = None,
    ) -> None:
        self._config, self._sampler, self._function, self._hooks = config, sampler, plugins.function, hooks
        self._needs_variance, self._passing = needs_variance, passing or Passing()
        self._order, self._prepared = order, dict[int, Group]()
        size, lag = config.prompts_per_step, batches_ahead(config)
        self.dispatcher = Dispatcher(
            Pace(size, total_steps, lag, config.max_off_policy_steps, config.over_sampling),
            lambda number: self._prepared.pop(number, None) or self._make_group(number),
            self._play,
            plugins.keep,
            config.max_dropped_groups or _DROPPED_BATCHES * max(size, 4),
        )
        self._context = RolloutContext(sampler, dispatcher=self.dispatcher)
        self._errors: collections.deque[str | None] = collections.deque(
            maxlen=max(_FAILURE_WINDOW, size * config.samples_per_prompt)
        )
        self._warned: set[str] = set()
        self._flat_steps = 0

    async def next_batch(self, step: int) -> Batch:
        limit = self._config.batch_timeout_s
        self._sampler.draw_log.forget_before(step - 1 - self._config.max_off_policy_steps)
        try:
            async with self._sampler.router.clock.timeout(limit) as deadline:
                groups = await self._function(self._context, step, hooks=self._hooks)
        except TimeoutError:
            if not deadline.expired():
                raise
            raise MilesError(f"Step {step} had no batch after rollout.batch_timeout_s={limit:g}.") from None
        finally:
            self._hooks.end_progress_batch()
        if self._config.function:
            await self._check(groups, step)
        self.dispatcher.commit(step, groups)
        entries = self.dispatcher.take_entries()
        outcomes = collections.Counter(entry["outcome"] for entry in entries)
        tallies = [entry[TALLY] for entry in entries if TALLY in entry]
        metrics = scored_metrics(tallies) | {
            **variance_metrics(tallies, self._passing),
            **batch_metrics(groups, step),
            "rollout/failed": sum(entry["failed_samples"] for entry in entries),
            "rollout/filtered_groups": outcomes[Outcome.FILTERED],
            "rollout/stale_groups": outcomes[Outcome.STALE],
            **source_metrics(entries),
        }
        self._warn_if_flat(groups, metrics)
        written = [{key: value for key, value in entry.items() if key != TALLY} for entry in entries]
        return Batch(step, groups, written, metrics)

    async def prepare(self) -> None:
        """Makes the next batch's groups while the trainer works, so that no engine waits for their tokenizing."""
        first = self.dispatcher.cursor
        for number in range(first, first + self._config.prompts_per_step):
            if number >= self.dispatcher.cursor and number not in self._prepared:
                try:
                    self._prepared[number] = self._make_group(number)
                except Exception:  # It is raised again in the step that needs this prompt.
                    return
                await asyncio.sleep(0)

    def _make_group(self, number: int) -> Group:
        return group_of(number, self._order.at(number), self._config.samples_per_prompt)

    async def _play(self, group: Group) -> None:
        await self._sampler.play(group)
        self._watch_failures(group)

    async def _check(self, groups: Any, step: int) -> None:
        check_groups(groups, "rollout.function", self._sampler.vocab_size)
        self._sampler.draw_log.hand_out([sample for group in groups for sample in group.samples])
        await gather(self._play(group) for group in groups if any(each.reward is None for each in group.usable))
        if not any(group.usable for group in groups):
            raise MilesError(f"Every sample of step {step} failed. The first:\n{groups[0].samples[0].error}")
        if (oldest := max(staleness(group, step) for group in groups)) > self._config.max_off_policy_steps:
            raise MilesError(
                f"rollout.function returned a group that is {oldest} steps stale, above rollout.max_off_policy_steps. "
                "Give it to context.discard, or raise the bound."
            )

    def _watch_failures(self, group: Group) -> None:
        played = [sample for sample in group.samples if sample.ending != UNRUNNABLE]
        failed = [sample for sample in played if sample.status is Status.FAILED or broke_reward(sample)]
        self._errors.extend([None] * (len(played) - len(failed)) + [sample.error or "" for sample in failed])
        if not failed:
            return
        limit = self._config.max_failure_rate
        errors = [error for error in self._errors if error is not None]
        if len(self._errors) == self._errors.maxlen and len(errors) > limit * len(self._errors):
            raise MilesError(
                f"{len(errors)} of the last {len(self._errors)} samples failed, above rollout.max_failure_rate="
                f"{limit:g}. The last one:\n{errors[-1]}"
            )
        for sample in failed:
            if (warning := _PENALIZED if sample.penalized else _LEFT_OUT) not in self._warned:
                self._warned.add(warning)
                log.warning("%s The cause:\n%s", warning, sample.error)

    def _warn_if_flat(self, groups: list[Group], metrics: dict[str, float]) -> None:
        is_flat = self._needs_variance and self._config.samples_per_prompt > 1 and not metrics["reward/varied_groups"]
        self._flat_steps = self._flat_steps + 1 if is_flat else 0
        if self._flat_steps in _FLAT_STEPS:
            sample = next(sample for group in groups for sample in group.usable)
            log.warning(
                "No group's rewards have any variance, so there is nothing to learn from (steps in a row: %d). "
                "For example, the reply %r got %s with the label %r.",
                self._flat_steps,
                sample.response[:300],
                sample.reward,
                sample.label,
            )
