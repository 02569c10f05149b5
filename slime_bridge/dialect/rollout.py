"""slime's own rollout function, for a plug-in that wraps it. A script that only names it gets miles' dispatcher."""

import asyncio
import statistics
from typing import Any

import miles
from slime_bridge.dialect.filters import Admission
from slime_bridge.dialect.generation import flat, generate_and_rm_group
from slime_bridge.dialect.helpers import run, sampling_params
from slime_bridge.dialect.imports import load_function
from slime_bridge.dialect.types import RolloutFnEvalOutput, RolloutFnOutput, RolloutFnTrainOutput, Sample

_MOST_BATCHES = 16


def generate_rollout(args: Any, rollout_id: int, data_source: Any, evaluation: bool = False) -> RolloutFnOutput:
    return _evaluate(args, data_source) if evaluation else _make_batch(args, data_source)


generate_rollout_fully_async = generate_rollout


def _make_batch(args: Any, source: Any) -> RolloutFnTrainOutput:
    path, size = args.dynamic_sampling_filter_path, args.rollout_batch_size
    keep, admission = load_function(path) if path else lambda *_: True, Admission(args)
    kept: list[list[Any]] = []
    metrics: dict[str, float] = {}
    for _ in range(_MOST_BATCHES):
        groups = run(
            _play(args, source.get_samples(args.over_sampling_batch_size), sampling_params(args, False), False)
        )
        while groups and len(kept) < size:
            group = groups.pop(0)
            scored = [sample for sample in flat(group) if sample.reward is not None]
            if scored and admission.admits(keep(args, scored), metrics):
                kept.append(group)
        if len(kept) == size:
            source.add_samples(groups if args.partial_rollout else [])
            return RolloutFnTrainOutput(kept, metrics)
    raise miles.MilesError(
        f"generate_rollout kept {len(kept)} of the {size} groups that it needs from {_MOST_BATCHES} batches. "
        "Check the reward and --dynamic-sampling-filter-path."
    )


def _evaluate(args: Any, source: Any) -> RolloutFnEvalOutput:
    """A list of samples counts once, with the mean of its rewards."""
    name, groups = source.whole_set()
    played = run(_play(args, groups, sampling_params(args, True, name), True))
    episodes, key = [flat(item) for group in played for item in group], args.eval_reward_key or args.reward_key

    def reward(samples: list[Sample]) -> float | None:
        if any(sample.reward is None for sample in samples):
            return None
        return statistics.fmean(each.reward[key] if isinstance(each.reward, dict) else each.reward for each in samples)

    last = [samples[-1] for samples in episodes]
    truncated = [sample.status is Sample.Status.TRUNCATED for sample in last]
    return RolloutFnEvalOutput(
        {name: {"rewards": list(map(reward, episodes)), "truncated": truncated, "samples": last}}
    )


async def _play(args: Any, groups: list[list[Sample]], params: dict[str, Any], evaluation: bool) -> list[list[Any]]:
    return await asyncio.gather(*(generate_and_rm_group(args, group, params, evaluation) for group in groups))
