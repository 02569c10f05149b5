"""Whether the jobs of a sweep can share one base, in one trainer and one set of engines, and how that fits."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from miles.config.load import leaves
from miles.config.saving import plain_values
from miles.config.schema import Config
from miles.engine.launch import normalized
from miles.errors import ConfigError
from miles.models import ModelSpec
from miles.plan.fit import Fit, fit_company, layout_keys
from miles.plan.lora import why_merged
from miles.plan.memory import Company
from miles.plan.plan import Plan

# Beside the layout, what the workers are started with.
_COMMON = (
    *("model.", "engine.", "placement.", "weights.", "algorithm.teacher", "optim.cpu_offload", "rollout.mode"),
    *("trainer.attention", "trainer.max_tokens_per_microbatch", "run.env", "run.timeout_s", "data.max_image_pixels"),
)
# With these, a pass of the engine has other tokens than its requests', or has them in another order.
_REARRANGING = ("speculative_", "enable_dp_attention", "enable_two_batch_overlap")


class CannotShare(Exception):
    """Why each job of a sweep needs workers of its own."""


@dataclass(frozen=True)
class Member:
    """What is needed of one job's own plan, which is much larger."""

    config: Config
    model: ModelSpec
    fit: Fit

    def fit_within(self, shared: Fit) -> Fit:
        """Its context stays what it is alone, and so do its prompts and the length of its replies."""
        return replace(shared, memory=replace(shared.memory, context=self.fit.memory.context))


def check_can_share(configs: Sequence[Config]) -> None:
    """As far as the configs say."""
    for reason in _reasons(configs):
        raise CannotShare(reason)


def shared_plan(members: Sequence[Member], plan: Plan) -> Plan:
    """What the shared workers are started from: one job's `plan`, made wide enough for all."""
    configs = tuple(each.config for each in members)
    values = [dict(leaves(plain_values(each))) for each in configs]  # Resolved, as a job that has begun has them.
    for key in sorted(set().union(*values)):
        is_common = key.startswith(_COMMON) or key in layout_keys(plan.config)
        if is_common and any(each.get(key) != values[0].get(key) for each in values):
            raise CannotShare(f"they differ in {key}")
    model = max((each.model for each in members), key=lambda each: each.num_adapter_parameters)
    if len({each.model.adapter and each.model.adapter.modules for each in members}) > 1:
        raise CannotShare("their adapters are on different layers")
    if len({bool(each.fit.placement.engines) for each in members}) > 1:
        raise CannotShare("only some of them generate")
    if plan.placement.engines and (reason := why_merged(model, plan.config, plan.config.placement.offload == "always")):
        raise CannotShare(f"the engines need each adapter merged in: {reason}")
    widest = {
        "rollout.top_k": max(each.rollout.top_k for each in configs),
        "algorithm.replay_routing": any(each.algorithm.replay_routing for each in configs),
    }
    for slots in range(min(len(members), plan.config.pool.adapters), 1, -1):
        try:
            fit = fit_company(Company(configs, slots), model, plan.teacher, plan.placement.nodes)
        except ConfigError:
            continue
        if all(_has_room(fit, each.fit) for each in members):
            return replace(plan, config=plan.config.updated(widest), model=model, fit=fit)
    raise CannotShare("two adapters do not fit beside the engines' weights")


def _has_room(shared: Fit, alone: Fit) -> bool:
    needs, has = alone.memory, shared.memory
    return has.context >= needs.context and has.longest_sample >= min(needs.longest_sample, needs.allowed_sample)


def _reasons(configs: Sequence[Config]) -> Iterator[str]:
    first = configs[0]
    if any(each.pool.is_used for each in configs):
        yield "pool.name or pool.devices is set"
    if first.pool.adapters == 1:
        yield "pool.adapters=1"
    if not all(each.lora.rank or each.lora.path for each in configs):
        yield "some train all weights"
    if any(each.algorithm.loss or each.algorithm.importance for each in configs):
        yield "a plug-in of one would run in the trainer of all"
    if first.cluster.address and any(each.agent.is_set for each in configs):
        yield "an agent on a cluster needs workers on each node"
    yield from (f"engine.args.{name} is set" for name in normalized(first.engine.args) if name.startswith(_REARRANGING))
