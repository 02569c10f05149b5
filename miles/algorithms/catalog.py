"""What each `algorithm.name` stands for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from miles.algorithms.advantages import centered_advantages, grpo_advantages, leave_one_out_advantages, plain_rewards
from miles.config.training import AlgorithmConfig


@dataclass(frozen=True)
class Algorithm:
    # From a group's rewards to a number for each trajectory. None if rewards are not learned from.
    advantages: Callable[[Sequence[float]], list[float]] | None = grpo_advantages
    loss: str = "clipped"  # Or "cispo", or "likelihood".
    reduction: str = "trajectory"
    clip_high: float | None = None
    sequence_ratio: bool = False
    discounted: bool = False  # The trajectory's number is its last token's reward, and flows back from there.
    whiten: bool = False
    critic: bool = False
    filter: str | None = None
    overlong_share: float = 0.0  # Of `rollout.max_new_tokens`.

    @property
    def supervised(self) -> bool:
        return self.loss == "likelihood"

    @property
    def compares_within_groups(self) -> bool:
        return self.advantages not in (None, plain_rewards)


ALGORITHMS = {
    "grpo": Algorithm(),
    "dr_grpo": Algorithm(centered_advantages, reduction="constant"),
    "dapo": Algorithm(reduction="token", clip_high=0.28, filter="varied_rewards", overlong_share=0.2),
    "gspo": Algorithm(sequence_ratio=True),
    "cispo": Algorithm(loss="cispo"),
    "rloo": Algorithm(leave_one_out_advantages),
    "reinforce_plus_plus": Algorithm(plain_rewards, discounted=True, whiten=True),
    "reinforce_plus_plus_baseline": Algorithm(centered_advantages, whiten=True),
    "ppo": Algorithm(plain_rewards, discounted=True, critic=True),
    "distill": Algorithm(None),
    "sft": Algorithm(None, loss="likelihood"),
}


def algorithm_of(config: AlgorithmConfig) -> Algorithm:
    """The named algorithm, with the choices that other keys make in its place."""
    named = ALGORITHMS[config.name]
    return replace(
        named,
        reduction=config.reduction or named.reduction,
        clip_high=config.clip_high or named.clip_high,
        whiten=named.whiten if config.whiten is None else config.whiten,
        overlong_share=named.overlong_share if config.overlong_share is None else config.overlong_share,
    )


def has_reference(config: AlgorithmConfig) -> bool:
    return bool(config.kl_loss_coef or config.kl_reward_coef)


def reshapes_advantages(config: AlgorithmConfig) -> bool:
    """Whether a token's advantage depends on more than its group's rewards, so that the ranks work it out."""
    algorithm = algorithm_of(config)
    return algorithm.discounted or algorithm.whiten or bool(config.kl_reward_coef)


def needs_every_trajectory(config: AlgorithmConfig) -> bool:
    """Whether a trajectory with no advantage can still have a gradient."""
    terms = config.kl_loss_coef or config.entropy_coef or config.teacher or config.loss or config.importance
    return bool(terms) or reshapes_advantages(config) or algorithm_of(config).supervised
