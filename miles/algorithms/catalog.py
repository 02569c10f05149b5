"""What each `algorithm.name` stands for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from miles.algorithms import losses, steps
from miles.algorithms.advantages import centered_advantages, grpo_advantages, leave_one_out_advantages, plain_rewards
from miles.config.training import AlgorithmConfig
from miles.models import ModelSpec
from miles.trainer.micro_batch import RankBatch
from miles.trainer.spec import POLICY, Role
from miles.trainer.verbs import Verbs


@dataclass(frozen=True)
class Algorithm:
    """The parts of an algorithm. The defaults are GRPO's."""

    # From a group's rewards to a number for each trajectory. None if rewards are not learned from.
    advantages: Callable[[Sequence[float]], list[float]] | None = grpo_advantages
    objective: losses.Objective = losses.clipped
    step: Callable[["Algorithm", Verbs, RankBatch], dict[str, float]] = steps.policy_gradient
    importance: steps.Importance | None = None  # In place of `algorithm.off_policy_correction`.
    sequence_ratio: bool = False
    discounted: bool = False  # The trajectory's number is its last token's reward, and flows back from there.
    filter: str | None = None
    config: AlgorithmConfig = field(default_factory=AlgorithmConfig)  # In the catalog, values for keys left unset.

    @property
    def supervised(self) -> bool:
        return self.step is steps.supervised

    @property
    def critic(self) -> bool:
        return self.step is steps.actor_critic

    @property
    def compares_within_groups(self) -> bool:
        return self.advantages not in (None, plain_rewards)

    @property
    def reshapes_advantages(self) -> bool:
        """Whether a token's advantage depends on more than its group's rewards, so that the ranks work it out."""
        return bool(self.discounted or self.config.whiten or self.config.kl_reward_coef)

    @property
    def needs_whole_batch(self) -> str | None:
        """The key because of which no group can be trained on before all of the step's are known."""
        config = self.config
        needs = {"minibatches": config.minibatches > 1, "whiten": config.whiten, "importance": config.importance}
        return next((f"algorithm.{key}" for key, is_set in needs.items() if is_set), None)

    @property
    def needs_every_trajectory(self) -> bool:
        """Whether a trajectory with no advantage can still have a gradient."""
        config = self.config
        terms = config.kl_loss_coef or config.entropy_coef or config.teacher or config.loss or config.importance
        return bool(terms) or self.reshapes_advantages or self.objective not in (losses.clipped, losses.cispo)


ALGORITHMS = {
    "grpo": Algorithm(),
    "dr_grpo": Algorithm(centered_advantages, config=AlgorithmConfig(reduction="constant")),
    "dapo": Algorithm(
        filter="varied_rewards", config=AlgorithmConfig(reduction="token", clip_high=0.28, overlong_share=0.2)
    ),
    "gspo": Algorithm(sequence_ratio=True),
    "cispo": Algorithm(objective=losses.cispo),
    "rloo": Algorithm(leave_one_out_advantages),
    "reinforce_plus_plus": Algorithm(plain_rewards, discounted=True, config=AlgorithmConfig(whiten=True)),
    "reinforce_plus_plus_baseline": Algorithm(centered_advantages, config=AlgorithmConfig(whiten=True)),
    "ppo": Algorithm(plain_rewards, step=steps.actor_critic, discounted=True),
    "distill": Algorithm(None),
    "sft": Algorithm(None, losses.likelihood, steps.supervised),
}


def algorithm_of(config: AlgorithmConfig) -> Algorithm:
    """The named algorithm. Its `config` is this one, with the algorithm's own values for the keys that are unset."""
    named = ALGORITHMS[config.name]
    unset = {key: getattr(named.config, key) for key, value in vars(config).items() if value is None}
    return replace(named, config=replace(config, **unset))


def has_reference(config: AlgorithmConfig) -> bool:
    return bool(config.kl_loss_coef or config.kl_reward_coef)


def scoring_roles() -> dict[str, Role]:
    """Those of a trainer that only measures a loss."""
    return {POLICY: Role()}


def roles_of(
    config: AlgorithmConfig, teacher: ModelSpec | None = None, critic_lr: float | None = None
) -> dict[str, Role]:
    """The models that the algorithm's step calls on. Their names are also those of their folders in a checkpoint."""
    roles = {POLICY: Role(trained=True)}
    if ALGORITHMS[config.name].critic:
        roles["critic"] = Role(trained=True, value_head=True, lr=critic_lr)
    if teacher:
        roles["teacher"] = Role(source=teacher)
    if has_reference(config):
        roles["reference"] = Role()
    return roles
