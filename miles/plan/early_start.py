"""Whether the trainer starts on a step's first groups while the rest still generate."""

from miles.algorithms.catalog import algorithm_of
from miles.config.schema import Config
from miles.plan.fit import Fit
from miles.rollout.early import EarlyStart
from miles.rollout.hooks import RolloutHooks
from miles.rollout.plugins import RolloutPlugins
from miles.trainer.layout import data_parallel_size

_MOST_PARTS = 16  # The last is what the engines wait for, and each costs a round of calls.
_EFFICIENT_TOKENS = 1024  # In one pass. With fewer, reading the weights takes much of its time.


def why_not_early(config: Config, fit: Fit, plugins: RolloutPlugins) -> str | None:
    placement = fit.placement
    reads_batch = (type(each).before_training is not RolloutHooks.before_training for each in plugins.hooks)
    needs_batch = algorithm_of(config.algorithm).needs_whole_batch
    reasons = {
        "trainer.early_start=never": config.trainer.early_start == "never",
        "no engine generates apart from the trainer": all(map(placement.is_shared, range(len(placement.engines)))),
        "async mode generates ahead instead": config.rollout.mode == "async",
        # Two jobs that each held a trainer's devices while they waited could starve one another's engines.
        "other jobs of the pool use that time": config.pool.is_used or fit.adapter_slots,
        "a replay generates nothing": config.run.replay_from,
        f"{needs_batch} needs the whole batch": needs_batch,
        "rollout.function makes the whole batch": config.rollout.function,
        "a hook's before_training gets the whole batch first": any(reads_batch),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def early_start(config: Config, fit: Fit, plugins: RolloutPlugins) -> EarlyStart | None:
    if why_not_early(config, fit, plugins):
        return None
    placement, groups, setting = fit.placement, config.rollout.prompts_per_step, config.trainer.early_start
    passes = data_parallel_size(fit.layout, len(placement.trainer)) * fit.layout.pp
    shared = sum(map(placement.is_shared, range(len(placement.engines))))
    return EarlyStart(
        is_repeatable=setting == "repeatable" or (setting == "auto" and config.run.device == "cpu"),
        least_groups=-(-groups // _MOST_PARTS),
        least_tokens=passes * min(_EFFICIENT_TOKENS, fit.memory.microbatch_tokens),
        first_groups=-(-groups * shared // len(placement.engines)),
    )


def describe_start(config: Config, fit: Fit, plugins: RolloutPlugins) -> str:
    reason = why_not_early(config, fit, plugins)
    return f"the trainer waits for each batch: {reason}" if reason else "the trainer starts while the tail generates"
