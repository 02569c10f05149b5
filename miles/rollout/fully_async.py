"""The rollout function that every run uses unless it names its own."""

from miles.rollout.context import RolloutContext
from miles.rollout.hooks import RolloutHooks
from miles.sample import Group


async def generate_rollout_fully_async(context: RolloutContext, step: int, *, hooks: RolloutHooks) -> list[Group]:
    """A step's groups, by the pacing rule. Those that it does not take stay in flight for later steps."""
    dispatcher, version = context._dispatcher, step - 1
    dispatcher.open_gate(version)
    groups = dispatcher.acceptable(step)
    reported = len(groups)
    try:
        hooks.begin_progress_batch(version, context.prompts_per_step, reported)
        while len(groups) < context.prompts_per_step:
            await dispatcher.changed()
            groups = dispatcher.acceptable(step)
            for _ in range(reported, len(groups)):
                hooks.bump_completed(target_weight_version=version)
            reported = max(reported, len(groups))
    finally:
        hooks.end_progress_batch()
    return sorted(groups, key=lambda group: group.number)
