"""Keys that do not go with the algorithm."""

from collections.abc import Iterator

from miles.algorithms.catalog import algorithm_of, has_reference
from miles.algorithms.losses import cispo
from miles.config.option import walk
from miles.config.schema import Config
from miles.config.training import AlgorithmConfig


def algorithm_problems(config: Config) -> Iterator[str]:
    keys, rollout, algorithm = config.algorithm, config.rollout, algorithm_of(config.algorithm)
    values, defaults = ({key: value for key, _, value in walk(each)} for each in (config, Config()))
    for key, reason in _idle_keys(config).items():
        if values[key] != defaults[key]:
            yield f"{key}={values[key]} {reason}. Remove it."
    if keys.name == "distill" and not keys.teacher:
        yield "algorithm.name=distill needs algorithm.teacher. Give a Hugging Face name or a folder."
    if len(keys.importance_bounds) != 2 or not keys.importance_bounds[0] <= 1 <= keys.importance_bounds[1]:
        yield f"algorithm.importance_bounds={keys.importance_bounds} must be two numbers around 1, such as [0.5,2]."
    if config.optim.lr is not None and config.optim.min_lr > config.optim.lr:
        yield f"optim.min_lr={config.optim.min_lr} is above optim.lr={config.optim.lr}. Lower it."
    if algorithm.supervised or rollout.function:
        return
    if keys.minibatches > (samples := rollout.prompts_per_step * rollout.samples_per_prompt):
        yield f"algorithm.minibatches={keys.minibatches} is more than a step's {samples} samples. Lower it."
    has_other_signal = keys.advantage or keys.loss or keys.teacher
    if rollout.samples_per_prompt == 1 and algorithm.compares_within_groups and not has_other_signal:
        yield (
            f"algorithm.name={keys.name} compares the replies to a prompt, and rollout.samples_per_prompt=1 gives it "
            "nothing to compare. Raise it, or use reinforce_plus_plus or ppo."
        )


def idle_clipping(keys: AlgorithmConfig) -> str | None:
    """With one update the policy's ratio is 1, unless it is taken against the engine."""
    if keys.minibatches > 1:
        return None
    has_ratio, defaults = keys.off_policy_correction == "clip" or keys.loss, AlgorithmConfig()
    names = ["value_clip"] if has_ratio else ["clip", "clip_high", "dual_clip", "value_clip"]
    idle = [f"algorithm.{name} has no effect" for name in names if getattr(keys, name) != getattr(defaults, name)]
    if keys.name in ("gspo", "cispo") and not has_ratio:
        idle.insert(0, f"algorithm.name={keys.name} gives the same update as grpo")
    elif keys.name == "dapo" and not (has_ratio or keys.clip_high):
        idle.insert(0, "dapo's higher clip has no effect")
    advice = "Set algorithm.minibatches above 1 for that to count."
    return f"With one update a step nothing is clipped, so {', and '.join(idle)}. {advice}" if idle else None


def _idle_keys(config: Config) -> dict[str, str]:
    """The keys that would be ignored, each with the reason."""
    keys, algorithm = config.algorithm, algorithm_of(config.algorithm)
    unused, correction = f"is not used by algorithm.name={keys.name}", keys.off_policy_correction
    importance = ["algorithm.importance_bounds", "algorithm.importance_tokens"]
    is_flat = config.optim.schedule == "constant" and not config.optim.warmup_share
    sampling = [
        *(f"algorithm.{key}" for key in ("clip", "clip_high", "dual_clip", "importance", "whiten", "kl_reward_coef")),
        *(f"algorithm.{key}" for key in ("off_policy_correction", "teacher", "advantage", "replay_routing")),
        *(f"rollout.{key}" for key in ("mode", "over_sampling", "filter", "filter_part")),
        *(f"rollout.{key}" for key in ("generate", "tools", "function")),
        *importance,
    ]
    rules = [
        (not algorithm.critic, ["algorithm.gae_lambda", "algorithm.value_clip", "optim.critic_lr"], unused),
        (not algorithm.discounted, ["algorithm.gamma"], unused),
        (algorithm.discounted, ["algorithm.advantage"], unused),
        (algorithm.advantages is None, ["algorithm.overlong_share"], unused),
        (algorithm.objective is cispo, ["algorithm.dual_clip"], unused),
        (keys.loss, ["algorithm.clip", "algorithm.clip_high", "algorithm.dual_clip"], "is replaced by algorithm.loss"),
        (not keys.teacher, ["algorithm.teacher_coef", "algorithm.teacher_revision"], "needs algorithm.teacher"),
        (not has_reference(keys), ["algorithm.kl_estimator"], "needs algorithm.kl_loss_coef or kl_reward_coef"),
        (correction in ("none", "clip"), importance, f"is not used with algorithm.off_policy_correction={correction}"),
        (keys.importance, [*importance, "algorithm.off_policy_correction"], "is replaced by algorithm.importance"),
        (config.optim.schedule == "constant", ["optim.min_lr"], "needs an optim.schedule that decays"),
        (is_flat, ["optim.decay_steps"], "needs an optim.schedule that decays, or optim.warmup_share"),
        (algorithm.supervised, sampling, unused),
    ]
    return {key: reason for applies, names, reason in rules if applies for key in names}
