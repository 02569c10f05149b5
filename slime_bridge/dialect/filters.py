"""slime's filters of groups, and what becomes of a filter's verdict."""

from dataclasses import replace
from typing import Any

from slime_bridge.dialect.types import DynamicFilterOutput, Sample


def check_reward_nonzero_std(args: Any, samples: list[Sample], **_: Any) -> DynamicFilterOutput:
    rewards = {sample.get_reward_value(args) for sample in samples}
    return DynamicFilterOutput(len(rewards) > 1, None if len(rewards) > 1 else f"zero_std_{round(min(rewards), 1)}")


def check_reward_nonzero_std_with_fallback(args: Any, samples: list[Sample], **_: Any) -> DynamicFilterOutput:
    return replace(check_reward_nonzero_std(args, samples), keep_when_insufficient=True)


class Admission:
    """Acts on one round's verdicts. The spares are the groups that over-sampling takes beyond the batch."""

    def __init__(self, args: Any) -> None:
        self._taken = args.over_sampling_batch_size
        self._spares = self._taken - args.rollout_batch_size

    def admits(self, verdict: Any, metrics: dict[str, float]) -> bool:
        """`verdict` is a bool or a `DynamicFilterOutput`. The reason for a drop is counted in `metrics`."""
        if getattr(verdict, "keep", verdict) or (
            getattr(verdict, "keep_when_insufficient", False) and not self._spares
        ):
            return True
        self._spares = (self._spares or self._taken) - 1  # Without one, slime takes a further batch.
        if reason := getattr(verdict, "reason", None):
            name = f"rollout/dynamic_filter/drop_{reason}"
            metrics[name] = metrics.get(name, 0) + 1
        return False
