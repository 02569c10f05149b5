"""What a plan allows, but would mislead if it went unsaid."""

from collections.abc import Iterator

import numpy as np

from miles.algorithms.checks import idle_clipping
from miles.config.schema import Config, EvalConfig
from miles.data.template import unused_variables
from miles.plan.early_start import why_not_early
from miles.plan.fit import Fit
from miles.plan.inputs import Prompts
from miles.plan.plan import Plan
from miles.plan.tokens import prompt_limit
from miles.weights.transports.delta import why_no_delta

_SAMPLING_KEYS = ("top_p", "top_k", "samples_per_prompt", "pass_part", "pass_threshold")


def input_cautions(plan: Plan) -> Iterator[str]:
    if unused := unused_variables(plan.config.data, plan.tokenizer):
        yield unused
    if plan.placement.trainer and (idle := idle_clipping(plan.config.algorithm)):
        yield idle
    if (plan.config.reward.rubric or plan.config.reward.judge_url) and not plan.grader.has_judge:
        yield "reward.rubric and reward.judge_url have no effect, since no reward is `judge`. See reward.function."
    start = plan.config.trainer.early_start
    if plan.trains and start in ("eager", "repeatable") and (why := why_not_early(plan.config, plan.fit, plan.plugins)):
        yield f"trainer.early_start={start} has no effect: {why}."
    yield from _delta_cautions(plan)
    yield from _prompt_cautions(plan.config, plan.prompts)
    yield from _loss_cautions(plan)


def fit_cautions(fit: Fit) -> Iterator[str]:
    memory, placement = fit.memory, fit.placement
    hosts = [placement.nodes[number].host for number in sorted({device.node for device in placement.devices})]
    if len(hosts) > 1 and (slow := [host.name for host in hosts if host.has_unusable_rdma]):
        yield (
            f"NCCL will use TCP, because it cannot open the RDMA adapters of {', '.join(slow)}. "
            "Install libibverbs and its providers. A container also needs /dev/infiniband."
        )
    if memory.longest_sample < memory.allowed_sample:
        yield (
            f"A sample may have {memory.allowed_sample:,} tokens, and the trainer is sure of room only for "
            f"{memory.longest_sample:,}. A longer one may end the run. "
            "To be safe, lower data.max_prompt_tokens, leave the layout to the plan, or use more GPUs."
        )


def _delta_cautions(plan: Plan) -> Iterator[str]:
    weights, placement = plan.config.weights, plan.placement
    if weights.transport != "delta" or not placement.trainer:
        return
    spec = plan.engine_spec
    if all(map(placement.is_shared, range(len(placement.engines)))):
        yield "weights.transport=delta has no effect, since no engine is apart from the trainer. See placement.mode."
    elif reason := why_no_delta(weights, spec.args, spec.model.adapter is not None):
        yield f"weights.transport=delta has no effect: {reason}."
    elif spec.dtype == "float32":
        yield "weights.transport=delta saves little in float32, where nearly every weight changes. See model.dtype."


def _prompt_cautions(config: Config, prompts: Prompts) -> Iterator[str]:
    yield from prompts.cautions
    sets = [("data.path", prompts.training, False)]
    sets += [(f"eval.path ({each.name})", each.prompts, bool(each.settings.path)) for each in prompts.evaluation]
    for key, found, is_evaluation in sets:
        if found and found.dropped:
            limit_key, _ = prompt_limit(config, is_evaluation)
            yield f"{key}: {found.dropped} prompts are too long, and are left out. See {limit_key}."
    for each in prompts.evaluation:
        if not each.by_loss and each.settings.temperature == 0 and (count := each.settings.samples_per_prompt) > 1:
            yield f'"{each.name}" is evaluated greedily, so its {count} samples are alike. Set eval.temperature=null.'
        if (
            prompts.training
            and each.settings.path
            and (count := int(np.isin(each.prompts.questions, prompts.training.questions).sum()))
        ):
            yield (
                f'{count:,} of the {len(each.prompts):,} prompts of the evaluation set "{each.name}" are also in the '
                "training data, so its score is not a held-out one. Remove them from one side, or use eval.holdout."
            )


def _loss_cautions(plan: Plan) -> Iterator[str]:
    config, sets = plan.config, plan.prompts.evaluation
    if not (sets and all(each.by_loss for each in sets)):
        return
    default = EvalConfig()
    given = {
        f"eval.{key}": any(getattr(each.settings, key) != getattr(default, key) for each in sets)
        for key in _SAMPLING_KEYS
    } | {
        "eval.temperature": any(each.settings.temperature for each in sets),
        "eval.max_new_tokens": any(each.settings.max_new_tokens != config.rollout.max_new_tokens for each in sets),
        "eval.function": bool(config.eval.function),
        "the reward": bool(config.reward.function or config.reward.group_function),
    }
    if idle := [key for key, is_set in given.items() if is_set]:
        yield (
            f"This evaluation measures a loss and generates nothing, so it does not use {', '.join(idle)}. "
            "To score replies, set both eval.path and reward.function."
        )
