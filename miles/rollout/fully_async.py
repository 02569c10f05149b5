"""The rollout function that every run uses unless it names its own."""

from miles.rollout.context import RolloutContext, dispatcher_of
from miles.rollout.hooks import RolloutHooks
from miles.sample import Group


async def generate_rollout_fully_async(context: RolloutContext, step: int, *, hooks: RolloutHooks) -> list[Group]:
    """A step's groups, by the pacing rule. Those that it does not take stay in flight for later steps."""
    dispatcher, version = dispatcher_of(context), step - 1
    dispatcher.open_gate(version)
    reported = count = dispatcher.acceptable(step)
    try:
        hooks.begin_progress_batch(version, context.prompts_per_step, reported)
        while count < context.prompts_per_step:
            await dispatcher.changed()
            count = dispatcher.acceptable(step)
            for _ in range(reported, count):
                hooks.bump_completed(target_weight_version=version)
            reported = max(reported, count)
    finally:
        hooks.end_progress_batch()
    return sorted(dispatcher.oldest_finished(count), key=lambda group: group.number)
