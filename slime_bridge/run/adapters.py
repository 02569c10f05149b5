"""slime's generate, reward, filter and TIS functions, with the signatures that miles calls."""

import asyncio
import copy
import functools
import statistics
import traceback
from collections.abc import Callable
from typing import Any

import miles
from slime_bridge.dialect import helpers
from slime_bridge.dialect.filters import Admission
from slime_bridge.dialect.generation import as_generate
from slime_bridge.dialect.rewards import async_rm, batched_async_rm, built_in
from slime_bridge.dialect.types import Sample
from slime_bridge.run.hooks import REPORTED
from slime_bridge.run.route import ROUTE, Scope, call_and_block
from slime_bridge.run.samples import Episode, follow_masks, origin, origins, score_of, to_ours, to_theirs

Plugin = Callable[..., Any]


def generate_adapter(args: Any, function: Plugin | None) -> Plugin:
    play = as_generate(function)
    turns = asyncio.Semaphore(helpers.concurrency(args))

    async def generate(sample: miles.Sample, context: miles.RolloutContext) -> list[miles.Sample]:
        theirs = to_theirs(args, sample, context.evaluation)
        params = copy.deepcopy(helpers.sampling_params(args, context.evaluation, sample.source))
        theirs.tokens = [] if function else list(sample.prompt_ids)
        scope = Scope(context, params["max_new_tokens"])
        async with turns:
            with ROUTE.serving(context, args.sglang_context_length):
                result = await ROUTE.run(scope, lambda: play(args, theirs, params, context.evaluation))
                samples = result if isinstance(result, list) else [result]
                episode = Episode(samples, samples is result, context.evaluation)
                return to_ours(args, episode, sample, [scope.calls, ROUTE.calls])

    return generate


def reward_adapter(args: Any, _: Plugin | None) -> Plugin:
    async def reward(sample: miles.Sample) -> Any:
        theirs, episode = origin(args, sample)
        episode.scoring = episode.scoring or asyncio.ensure_future(_score_episode(args, episode))
        if failure := await episode.scoring:
            episode.scoring = None  # miles repeats a call that failed, to see whose fault that was.
            raise miles.MilesError(failure)
        follow_masks(args, [sample])
        return score_of(args, theirs.reward, episode.evaluation)

    return reward


def group_reward_adapter(args: Any, _: Plugin | None) -> Plugin:
    async def group_reward(samples: list[miles.Sample]) -> list[Any]:
        await _score(args, origins(args, samples), as_list=True)
        follow_masks(args, samples)
        return [
            score_of(args, theirs.reward, episode.evaluation) for theirs, episode in (origin(args, s) for s in samples)
        ]

    return group_reward


def built_in_adapter(args: Any, _: None) -> Plugin:
    def built_in_reward(sample: miles.Sample) -> Any:
        theirs = Sample(response=sample.response, label=sample.label, metadata=helpers.metadata_of(args, sample))
        return score_of(args, built_in(args, theirs))

    return built_in_reward


def filter_adapter(args: Any, function: Plugin) -> Plugin:
    admission = functools.lru_cache(maxsize=1)(lambda round_number: Admission(args))

    def keep(group: miles.Group) -> bool:
        verdict = call_and_block("--dynamic-sampling-filter-path", function, args, origins(args, group.usable))
        follow_masks(args, group.usable)
        return admission(ROUTE.round).admits(verdict, REPORTED)

    return keep


def processed_rewards_adapter(*_: Any) -> Plugin:
    """The hooks have put the whole batch through the post-processing."""
    return lambda samples: [sample.advantage for sample in samples]


def centered_adapter(*_: Any) -> Plugin:
    def centered(samples: list[miles.Sample]) -> list[float]:
        pieces: dict[int, list[float]] = {}
        for sample in samples:
            pieces.setdefault(sample.index, []).append(sample.reward or 0.0)
        rewards = {index: statistics.mean(each) for index, each in pieces.items()}
        mean = statistics.mean(rewards.values())
        return [rewards[sample.index] - mean for sample in samples]

    return centered


def tis_adapter(args: Any, function: Plugin) -> Plugin:
    """The function weighs and masks each token's loss, so what it makes of a loss of 1 is that token's weight."""
    import torch

    is_checked = False

    def weigh(loss: Any, old: list[Any], engine: list[Any]) -> tuple[Any, dict[str, Any]]:
        lengths = [len(each) for each in old]
        weighed, masks, metrics = function(
            args=args,
            pg_loss=loss.clone(),
            train_log_probs=[each.clone() for each in old],
            rollout_log_probs=[each.clone() for each in engine],
            loss_masks=[torch.ones_like(each, dtype=torch.int32) for each in old],
            total_lengths=list(lengths),
            response_lengths=list(lengths),
        )
        return weighed * torch.cat(list(masks)), metrics or {}

    def importance(old: list[Any], engine: list[Any]) -> tuple[list[Any], dict[str, float]]:
        nonlocal is_checked
        ones = torch.ones_like(torch.cat(old))
        weights, metrics = weigh(ones, old, engine)
        if not is_checked:
            probe, is_checked = 3 * ones.cumsum(0).cos(), True
            if not torch.allclose(weigh(probe, old, engine)[0], weights * probe, rtol=1e-3, equal_nan=True):
                raise miles.MilesError("--custom-tis-function-path must only multiply pg_loss by weights, or mask it.")
        means = {name: float(torch.as_tensor(value).float().mean()) for name, value in metrics.items()}
        return list(weights.split([len(each) for each in old])), means

    return importance


async def _score_episode(args: Any, episode: Episode) -> str | None:
    """Gives a failure as text. An exception's frames would keep the episode's samples alive for the whole run."""
    try:
        await _score(args, episode.samples, episode.is_list)
    except Exception:
        return traceback.format_exc()
    episode.warn_if_uneven()
    return None


async def _score(args: Any, samples: list[Sample], as_list: bool) -> None:
    pending = [sample for sample in samples if sample.reward is None]
    result = await ROUTE.run(Scope(), lambda: batched_async_rm(args, pending) if as_list else async_rm(args, *pending))
    if as_list and (isinstance(result, dict | str) or not hasattr(result, "__len__") or len(result) != len(pending)):
        raise miles.MilesError(f"The reward got a list of {len(pending)} and gave {result!r:.80}. Return one for each.")
    for sample, reward in zip(pending, result if as_list else [result], strict=True):
        sample.reward = reward
