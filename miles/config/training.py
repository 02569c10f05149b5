"""Options of the update: the algorithm, the adapter, the optimizer and the trainer's layout."""

from dataclasses import dataclass
from typing import Any

from miles.config.option import option

_GROUP_ALGORITHMS = ["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo"]
_ALGORITHMS = [*_GROUP_ALGORITHMS, "reinforce_plus_plus", "reinforce_plus_plus_baseline", "ppo", "distill", "sft"]


@dataclass(frozen=True)
class AlgorithmConfig:
    """The advantage, the loss and their terms."""

    name: str = option("grpo", "The advantage estimator and the loss.", choices=_ALGORITHMS)
    reduction: str | None = option(
        None,
        "What the loss is a mean over. By default `token` in `dapo`, `constant` in `dr_grpo`, and else `trajectory`.",
        choices=["trajectory", "token", "constant"],
    )
    minibatches: int = option(1, "Optimizer steps for each batch, each on its own part of it.", at_least=1)
    clip: float = option(0.2, "The policy's ratio is clipped at 1 less this.", above=0, at_most=1)
    clip_high: float | None = option(None, "And at 1 plus this. By default `algorithm.clip`; 0.28 in `dapo`.", above=0)
    dual_clip: float | None = option(None, "The largest ratio that counts where the advantage is negative.", above=1)
    whiten: bool | None = option(None, "Standardise advantages over the batch's tokens. By default in REINFORCE++.")
    overlong_share: float | None = option(
        None,
        "Over this last share of `rollout.max_new_tokens`, a reply loses up to 1 of reward. By default 0.2 in `dapo`.",
        at_least=0,
        at_most=1,
    )
    entropy_coef: float = option(0.0, "Weight of the entropy bonus.", at_least=0)
    kl_loss_coef: float = option(0.0, "Weight, in the loss, of the KL from the run's starting model.", at_least=0)
    kl_reward_coef: float = option(0.0, "Weight of that KL as a penalty on each token's reward.", at_least=0)
    kl_estimator: str | None = option(
        None, "By default `k3` in the loss and `k1` in the reward.", choices=["k1", "k2", "k3", "low_var_kl"]
    )
    off_policy_correction: str = option(
        "truncate",
        "Weigh tokens by their importance ratio. Outside the bounds, `truncate` clamps it and `mask` makes it 0. "
        "`clip` has no weight, and takes the policy's ratio against the engine.",
        choices=["truncate", "mask", "clip", "none"],
    )
    importance_bounds: list[float] = option([0.0, 2.0], "The lowest and the highest importance ratio.", at_least=0)
    importance_tokens: str = option(
        "stale",
        "`stale` corrects tokens that older weights sampled. `all` also corrects the gap between engine and trainer.",
        choices=["stale", "all"],
    )
    gamma: float = option(1.0, "Discount for each token, in `ppo` and `reinforce_plus_plus`.", at_least=0, at_most=1)
    gae_lambda: float = option(1.0, "GAE's lambda, in `ppo`.", at_least=0, at_most=1)
    value_clip: float = option(0.2, "How far the critic gains by moving a value within one batch.", above=0)
    teacher: str | None = option(None, "A model to distil from: a Hugging Face name, or a folder.")
    teacher_revision: str | None = option(None, "As `model.revision`.")
    teacher_coef: float = option(1.0, "Weight of the KL from the teacher in each token's advantage.", above=0)
    replay_routing: bool = option(False, "In an MoE model, train with the experts that the engine chose.")
    advantage: str | None = option(None, "A plug-in that gives a group's advantages: `(samples) -> list`.")
    loss: str | None = option(None, "A plug-in that gives each token's loss: `(tokens) -> Tensor`.")
    importance: str | None = option(None, "A plug-in that gives the importance weights: `(old, engine) -> list`.")


@dataclass(frozen=True)
class LoraConfig:
    """A low-rank adapter that is trained in place of the model's own weights. `rank` or `path` turns it on."""

    rank: int | None = option(None, "The adapter's rank.", at_least=1)
    alpha: float | None = option(None, "The adapter is scaled by this over its rank. By default 32.", above=0)
    rslora: bool | None = option(None, "Scale by `lora.alpha` over the square root of the rank.")
    targets: Any = option(
        None,
        "The modules to adapt: a list of their names' endings, or a regular expression for whole names. "
        "By default every linear layer of the blocks, experts included.",
    )
    path: str | None = option(None, "The folder of a PEFT adapter to start from. It decides the keys above.")


@dataclass(frozen=True)
class OptimConfig:
    """AdamW and its schedule."""

    lr: float | None = option(None, "AdamW's learning rate. By default 1e-6, and 1e-5 with LoRA.", at_least=0)
    critic_lr: float | None = option(None, "The critic's, in `ppo`. By default `optim.lr`.", at_least=0)
    warmup_steps: int = option(0, "Steps over which the rate rises in a line.", at_least=0)
    warmup_share: float = option(
        0.0, "The warm-up as a share of `optim.decay_steps`, if that is longer.", at_least=0, below=1
    )
    schedule: str = option("constant", "After the warm-up.", choices=["constant", "linear", "cosine"])
    decay_steps: int | None = option(
        None, "The step after which a decay ends, warm-up included. By default `run.steps`.", at_least=1
    )
    min_lr: float = option(0.0, "The rate at which a decay ends.", at_least=0)
    betas: list[float] = option([0.9, 0.999], "AdamW's two decay rates.", at_least=0, below=1)
    eps: float = option(1e-8, "AdamW's epsilon.", above=0)
    weight_decay: float = option(0.0, "Decoupled weight decay. Norms and biases are spared.", at_least=0)
    clip_grad: float = option(1.0, "Largest gradient norm. 0 turns clipping off.", at_least=0)
    cpu_offload: bool = option(False, "Keep master weights and Adam's state in host memory.", may_change=True)


@dataclass(frozen=True)
class TrainerConfig:
    """How the trainer divides the model and the batch."""

    tp: int | None = option(None, "Tensor parallel size. By default the plan chooses.", at_least=1, may_change=True)
    pp: int | None = option(None, "Pipeline parallel size. By default the plan chooses.", at_least=1, may_change=True)
    cp: int | None = option(None, "Context parallel size. By default the plan chooses.", at_least=1, may_change=True)
    ep: int | None = option(None, "Expert parallel size. By default the plan chooses.", at_least=1, may_change=True)
    max_tokens_per_microbatch: int | None = option(
        None, "Tokens computed in one forward pass. By default, from the free memory.", at_least=1, may_change=True
    )
    share_prefix: bool = option(True, "Compute tokens that samples share only once.", may_change=True)
    recompute: bool | None = option(
        None,
        "Compute each layer again in the backward pass, and keep only its input. By default the plan chooses.",
        may_change=True,
    )
    attention: str = option(
        "auto",
        "On a GPU, `auto` is the newest FlashAttention that works there, and `flash2` is torch's own. "
        "`sdpa` runs under a mask, and is much slower.",
        choices=["auto", "flash2", "sdpa"],
        may_change=True,
    )
    early_start: str = option(
        "auto",
        "In sync mode, train on finished groups while the rest generate. `eager` takes them as they come, and "
        "`repeatable` in an order that timing does not change. `auto` is `eager` on a GPU and `repeatable` on a CPU.",
        choices=["auto", "eager", "repeatable", "never"],
        may_change=True,
    )
    max_logprob_diff: float | None = option(
        None,
        "Raise the alarm when `train/on_policy_logprob_abs_diff` is above this. "
        "By default 0.001 in float32 and 0.1 in bfloat16.",
        above=0,
        may_change=True,
    )
