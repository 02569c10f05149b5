"""Every key that a recipe or the command line may set."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from miles.config.agent import AgentConfig
from miles.config.environment import Place, Reference
from miles.config.inputs import DataConfig, RewardConfig
from miles.config.openenv import OpenEnvConfig
from miles.config.option import option
from miles.config.pool import PoolConfig
from miles.config.slurm import SlurmConfig
from miles.config.tracking import TrackingConfig
from miles.config.training import AlgorithmConfig, LoraConfig, OptimConfig, TrainerConfig


@dataclass(frozen=True)
class RunConfig:
    """The run as a whole: its folder, length, seed and device."""

    dir: str | None = option(
        None, "The run's folder. An existing one is resumed. By default, `runs/<recipe>-<time>`.", may_change=True
    )
    steps: int = option(100, "Steps to train for.", at_least=1, may_change=True)
    seed: int = option(
        1234, "Decides the order of the prompts and, on a CPU, every sampled token.", at_least=0, below=2**31
    )
    device: str = option(
        "auto", "`auto` is CUDA where there is a GPU.", choices=["auto", "cpu", "cuda"], may_change=True
    )
    fork_from: str | None = option(None, "A checkpoint whose weights a new run starts from.", may_change=True)
    branch_from: str | None = option(
        None,
        "Go back to `RUN/checkpoints/step_N`, and train on from there in a new folder: by default `RUN-from-N`.",
        may_change=True,
    )
    replay_from: str | None = option(
        None, "A run whose saved samples this one trains on, with no engine or evaluation."
    )
    allow_changes: bool = option(False, "Resume although settings or inputs differ, and record that.", may_change=True)
    save_samples_every: int = option(1, "Steps between files of samples. 0 saves none.", at_least=0, may_change=True)
    env: list[str] = option([], "Names of environment variables to pass to the workers on every node.", may_change=True)
    plugin_args: dict[str, Any] = option(
        {},
        "Settings of your own, for `miles.run_config()`. They are saved, and count as part of each plug-in.",
        may_change=True,
    )
    timeout_s: float = option(3600.0, "Seconds that one call to a worker may take.", above=0, may_change=True)
    grace_s: float = option(20.0, "After a signal, seconds that generation may go on.", at_least=0, may_change=True)
    max_restarts: int = option(3, "Restarts of the trainer without a new checkpoint.", at_least=0, may_change=True)


@dataclass(frozen=True)
class ModelConfig:
    """The model to train."""

    path: str | None = option(None, "A Hugging Face model's name, or a folder.")
    revision: str | None = option(
        None,
        "The hub's branch, tag or commit: by default `main`, or a pinned commit for the quick start's model. "
        "A run records the commit that it got. Changing `model.path` drops a recipe's revision.",
    )
    dtype: str | None = option(None, "By default bfloat16 on CUDA, float32 on a CPU.", choices=["float32", "bfloat16"])
    vision: str = option(
        "frozen",
        "What becomes of a vision model's tower. `none` leaves it out, which saves memory in a run on text.",
        choices=["frozen", "trained", "none"],
    )


@dataclass(frozen=True)
class RolloutConfig:
    """How a step's samples are drawn, and how far generation may run ahead."""

    prompts_per_step: int = option(8, "Groups in a step's batch.", at_least=1)
    samples_per_prompt: int = option(8, "Replies in a group.", at_least=1)
    max_new_tokens: int = option(256, "The most tokens that one call samples.", at_least=1)
    temperature: float = option(1.0, "Sampling temperature. The trainer scales its logits alike.", at_least=0)
    top_p: float = option(
        1.0,
        "Sample from the likeliest tokens that hold this probability: at most 2,048, or `rollout.top_k`.",
        above=0,
        at_most=1,
    )
    top_k: int = option(-1, "Sample from this many of the likeliest tokens. -1 is all.", at_least=-1)
    mode: str = option("sync", "`async` generates while the trainer trains.", choices=["sync", "async"])
    target_lag: int = option(1, "In async mode, batches that generation may run ahead of training.", at_least=0)
    max_off_policy_steps: int = option(8, "No group staler than this is trained.", at_least=0)
    over_sampling: int = option(0, "Extra groups to keep in flight, so that a filter has spares.", at_least=0)
    filter: str | None = option(None, "Drops groups: `varied_rewards`, or a plug-in `(group) -> bool`.")
    filter_part: str | None = option(
        None, "Drops the groups whose replies all score the same in this part of the reward, whatever the rest does."
    )
    max_failure_rate: float = option(
        0.5, "The run stops when a larger share of its samples fails.", at_least=0, at_most=1, may_change=True
    )
    max_dropped_groups: int | None = option(
        None, "Stop after this many groups in a row are dropped. By default, 16 batches.", at_least=1, may_change=True
    )
    generate: str | None = option(None, "A plug-in that plays one episode: `async (sample, context)`.")
    tools: list[str] = option([], "Python functions that the model may call, each named as a plug-in.")
    max_turns: int = option(10, "With `rollout.tools`, the most turns that the model takes in an episode.", at_least=1)
    tool_timeout_s: float = option(60.0, "Seconds that one call of a tool may take.", above=0, may_change=True)
    function: str | None = option(None, "A plug-in that makes a step's batch: `async (context, step, *, hooks)`.")
    hooks: list[str] = option([], "Plug-ins that subclass `miles.RolloutHooks`.", may_change=True)
    timeout_s: float = option(
        3600.0, "Seconds for one episode, not counting while all engines sleep.", above=0, may_change=True
    )
    batch_timeout_s: float = option(
        86400.0, "Seconds for a step's whole batch, counted alike.", above=0, may_change=True
    )


@dataclass(frozen=True)
class EngineConfig:
    """The SGLang servers."""

    tp: int | None = option(None, "Devices for each engine. By default the plan chooses.", at_least=1, may_change=True)
    args: dict[str, Any] = option(
        {}, "Any SGLang server option, such as `{chunked_prefill_size: 4096}`.", may_change=True
    )
    timeout_s: float = option(
        900.0,
        "An engine that takes this long to start, or has work and is silent, is replaced.",
        above=0,
        may_change=True,
    )
    max_restarts: int = option(3, "Restarts of one engine with no reply in between.", at_least=0, may_change=True)


@dataclass(frozen=True)
class PlacementConfig:
    """Which devices train, and which generate."""

    mode: str = option(
        "colocate", "Which devices the trainer has.", choices=["colocate", "split", "overlap"], may_change=True
    )
    trainer_devices: int | None = option(
        None, "The trainer's devices in the whole cluster.", at_least=1, may_change=True
    )
    rollout_devices: int | None = option(
        None, "The engines' devices in the whole cluster.", at_least=1, may_change=True
    )
    offload: str = option(
        "auto",
        "Whether each side leaves a shared device for the other. `auto` moves only what does not fit.",
        choices=["auto", "always", "never"],
        may_change=True,
    )


@dataclass(frozen=True)
class ClusterConfig:
    """Where the workers run."""

    address: str | None = option(
        None, "The `host:port` of a Ray cluster to join. By default, a private Ray on this machine.", may_change=True
    )
    nodes: int = option(1, "Wait until the cluster has this many nodes.", at_least=1, may_change=True)
    timeout_s: float = option(300.0, "Seconds to wait for Ray, its nodes and their devices.", above=0, may_change=True)
    backend: str = option(
        "ray",
        "`in_process` runs the workers on threads of the driver, for debuggers. It takes one trainer device.",
        choices=["ray", "in_process"],
        may_change=True,
    )


@dataclass(frozen=True)
class WeightsConfig:
    """How new weights reach the engines."""

    transport: str = option(
        "auto",
        "To engines that are apart, `broadcast` sends all weights and `delta` those that changed. `auto` takes "
        "`delta` in bfloat16 between nodes without RDMA. A shared device shares memory, except with `disk`.",
        choices=["auto", "broadcast", "delta", "disk"],
        may_change=True,
    )
    bucket_mib: float | None = option(
        None,
        "Weights sent at a time: by default a 32nd of the model, from 256 to 2048, and all of it on one shared "
        "CPU device. A larger tensor goes alone.",
        above=0,
        may_change=True,
    )
    merge_adapter: bool = option(
        False,
        "Send whole weights with the adapter merged in, even where the engines can take it alone.",
        may_change=True,
    )
    verify_every: int = option(
        20,
        "Steps between checksums, besides the first sync, the first delta and a restart. 0 is none, and no deltas, "
        "for an engine that quantizes.",
        at_least=0,
        may_change=True,
    )


@dataclass(frozen=True)
class CheckpointConfig:
    """When a run saves, and what it keeps."""

    every: int | None = option(
        None,
        "Steps between checkpoints. By default, as often as 2% of the time pays for, and at least every 30 minutes.",
        at_least=1,
        may_change=True,
    )
    keep: int = option(2, "Newest checkpoints to keep, besides the best evaluated.", at_least=1, may_change=True)
    keep_every: int | None = option(
        None, "Also save at every Nth step, and keep those checkpoints.", at_least=1, may_change=True
    )
    export_every: int | None = option(
        None, "Export every Nth step's model, or adapter, to `exports/step_N`.", at_least=1, may_change=True
    )
    background: bool = option(False, "Write while training goes on, from a copy in host memory.", may_change=True)


@dataclass(frozen=True)
class EvalConfig:
    """The evaluation sets, and how they are sampled."""

    path: Any = option(
        None,
        "A file, a map of names to files, or a list of named entries. In place of a file, an entry as in `data.path`, "
        "which may have sampling keys too.",
        may_change=True,
    )
    holdout: float | None = option(None, "Evaluate on this share, or number, of the training prompts.", above=0)
    every: int = option(20, "Steps between evaluations. Also at step 0 and the last step.", at_least=1, may_change=True)
    temperature: float | None = option(
        None,
        "By default 0, which is greedy, or `rollout.temperature` with several samples.",
        at_least=0,
        may_change=True,
    )
    top_p: float = option(
        1.0, "Sample from the likeliest tokens that hold this probability.", above=0, at_most=1, may_change=True
    )
    top_k: int = option(-1, "As `rollout.top_k`.", at_least=-1, may_change=True)
    samples_per_prompt: int = option(
        1, "Replies to each prompt. Above 1, pass@k is reported.", at_least=1, may_change=True
    )
    pass_part: str | None = option(
        None, "The part of the reward that pass@k reads. By default, the reward.", may_change=True
    )
    pass_threshold: float | None = option(None, "The least score that is a pass. By default 1.", may_change=True)
    max_new_tokens: int | None = option(None, "By default, `rollout.max_new_tokens`.", at_least=1, may_change=True)
    max_prompt_tokens: int | None = option(
        None,
        "For `eval.path`, in place of `data.max_prompt_tokens`. 0 is as if neither were set.",
        at_least=0,
        may_change=True,
    )
    function: str | None = option(
        None, "A plug-in that evaluates a set: `async (context, name, version, groups)`.", may_change=True
    )


@dataclass(frozen=True)
class Config:
    """Every section. `references` are the values that came from the environment."""

    run: RunConfig = field(default_factory=RunConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    agent: AgentConfig = field(default_factory=AgentConfig)
    openenv: OpenEnvConfig = field(default_factory=OpenEnvConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    engine: EngineConfig = field(default_factory=EngineConfig)
    placement: PlacementConfig = field(default_factory=PlacementConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    pool: PoolConfig = field(default_factory=PoolConfig)
    slurm: SlurmConfig = field(default_factory=SlurmConfig)
    weights: WeightsConfig = field(default_factory=WeightsConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    tracking: TrackingConfig = field(default_factory=TrackingConfig)
    references: dict[Place, Reference] = field(
        default_factory=dict, compare=False, repr=False, metadata={"omegaconf_ignore": True}
    )

    def updated(self, values: Mapping[str, Any]) -> "Config":
        """A copy with these values, by dotted key."""
        sections: dict[str, dict[str, Any]] = {}
        for key, value in values.items():
            section, name = key.split(".")
            sections.setdefault(section, {})[name] = value
        return replace(self, **{section: replace(getattr(self, section), **own) for section, own in sections.items()})
