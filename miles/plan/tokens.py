"""How long a run's prompts and samples may be, and the tokens that its caches and micro-batch need for them."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace

from miles.algorithms.catalog import algorithm_of
from miles.cluster.placement import Placement
from miles.config.schema import Config
from miles.models import ModelSpec
from miles.plan.assumed import ASSUMED, Assumed
from miles.rollout.evaluation import eval_settings
from miles.rollout.pacing import batches_ahead
from miles.rollout.sampler import INPUT_MARGIN

_TYPICAL_PROMPT = 512
_SMALLEST_MICROBATCH = 256


@dataclass(frozen=True)
class Tokens:
    """A run's needs in tokens: the least that it can do with, and what it would use."""

    context: int
    allowed_sample: int
    least_cache: int
    per_sample: int  # In the cache.
    running: int  # The requests that `wanted_cache` is for.
    least_microbatch: int
    wanted_microbatch: int

    @property
    def wanted_cache(self) -> int:
        return max(self.context, self.running * self.per_sample)


def default_longest_prompt(config: Config) -> int | None:
    """Fixed, so that the same prompts are kept whatever the device, the layout or the evaluation."""
    return None if _is_open_ended(config) else max(each.longest_prompt for each in ASSUMED.values())


def prompt_limit(config: Config, is_evaluation: bool) -> tuple[str, int | None]:
    """The key that limits the prompts of `eval.path` or of `data.path`, and its limit."""
    if is_evaluation and config.eval.max_prompt_tokens is not None:
        return "eval.max_prompt_tokens", config.eval.max_prompt_tokens or None
    return "data.max_prompt_tokens", config.data.max_prompt_tokens


def typical_prompt(config: Config, model: ModelSpec) -> int:
    """Its tokens are assumed, because the plan comes before the data. A model that sees gets one largest image."""
    typical = _TYPICAL_PROMPT + (model.tower.sizing.most_tokens if model.tower else 0)
    return min(config.data.max_prompt_tokens or typical, typical)


def _is_open_ended(config: Config) -> bool:
    rollout = config.rollout
    return bool(rollout.generate or rollout.tools or rollout.function or config.agent.is_set or config.openenv.url)


def token_needs(config: Config, model: ModelSpec, placement: Placement, for_the_longest: bool) -> Tokens:
    defaults, rollout, limit = ASSUMED[config.run.device], config.rollout, config.data.max_prompt_tokens
    limits = [limit, prompt_limit(config, bool(config.eval.path))[1]]
    prompt, longest_prompt = typical_prompt(config, model), max(each or defaults.longest_prompt for each in limits)
    budgets = [each.max_new_tokens or 0 for each in eval_settings(config.eval, rollout.max_new_tokens).values()]
    after_prompt = max([rollout.max_new_tokens, *budgets]) + INPUT_MARGIN
    is_open_ended = _is_open_ended(config) or not placement.engines
    context = model.context_length if is_open_ended else min(model.context_length, longest_prompt + after_prompt)
    groups = (1 + batches_ahead(rollout)) * rollout.prompts_per_step + rollout.over_sampling
    samples = groups * rollout.samples_per_prompt
    running = min(defaults.max_running, math.ceil(samples / max(1, len(placement.engines))))
    per_sample = min(context, rollout.max_new_tokens + prompt // rollout.samples_per_prompt)
    chosen = config.trainer.max_tokens_per_microbatch
    allowed = typical = min(context, prompt + rollout.max_new_tokens)
    if config.run.device == "cuda" and placement.trainer:  # A CPU can borrow from the system for a rare long one.
        if algorithm_of(config.algorithm).supervised:
            allowed = min(model.context_length, max(each or model.context_length for each in limits))
        else:
            allowed = context if _is_open_ended(config) else min(context, (limit or prompt) + rollout.max_new_tokens)
    # A sample longer than a micro-batch runs alone, so there must be room for one.
    least_microbatch = max(chosen or _SMALLEST_MICROBATCH, allowed if for_the_longest else min(allowed, typical))
    return Tokens(
        context=context,
        allowed_sample=allowed,
        least_cache=min(context, max(each or prompt for each in limits) + after_prompt),
        per_sample=per_sample,
        running=running,
        least_microbatch=least_microbatch,
        wanted_microbatch=max(least_microbatch, chosen or defaults.microbatch),
    )


def needs_together(each: Sequence[Tokens], slots: int, defaults: Assumed) -> Tokens:
    """Any `slots` of them may generate at once. They train in turn."""
    most = Tokens(*map(max, zip(*map(astuple, each), strict=True)))
    return replace(most, running=min(defaults.max_running, most.running * slots))
