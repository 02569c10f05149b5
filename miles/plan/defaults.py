"""Resolves the defaults that depend on the device or the algorithm. It is done once, before any plug-in reads them."""

from dataclasses import replace

from miles.algorithms.catalog import algorithm_of
from miles.config.agent import AgentConfig
from miles.config.openenv import OpenEnvConfig
from miles.config.schema import Config, EvalConfig, RolloutConfig
from miles.devices.host import default_dtype
from miles.plan.lora import resolved_lora

_LR, _LORA_LR = 1e-6, 1e-5
_SEEDS = "seeds:10000"
_TOOL_KEYS = ("tools", "max_turns", "tool_timeout_s")


def resolved(config: Config, training: bool = True) -> Config:
    """`run.device` must be `cpu` or `cuda` already."""
    config = config.updated({"model.dtype": config.model.dtype or default_dtype(config.run.device)})
    config = replace(config, lora=resolved_lora(config.lora))
    if config.optim.lr is None:
        config = config.updated({"optim.lr": _LORA_LR if config.lora.rank else _LR})
    if config.openenv.url and not config.data.path and not algorithm_of(config.algorithm).supervised:
        config = config.updated({"data.path": _SEEDS})
    if not training:
        return config
    if config.run.replay_from:  # So that the saved config of the run that is replayed can serve as it is.
        config = replace(config, eval=EvalConfig(), agent=AgentConfig(), openenv=OpenEnvConfig())
        config = config.updated(dict.fromkeys(["rollout.generate", "rollout.function", "rollout.filter"]))
        config = config.updated(
            {f"rollout.{key}": getattr(RolloutConfig(), key) for key in ("filter_part", *_TOOL_KEYS)}
        )
    algorithm, rollout = algorithm_of(config.algorithm), config.rollout
    return config.updated(
        {
            "rollout.filter": rollout.filter or algorithm.filter,
            "rollout.samples_per_prompt": 1 if algorithm.supervised else rollout.samples_per_prompt,
        }
    )


def with_epochs_as_steps(config: Config, prompts: int) -> Config:
    """The saved config has steps in place of epochs, so that a resume may raise them."""
    if not config.data.epochs:
        return config
    steps = config.data.epochs * max(1, prompts // config.rollout.prompts_per_step)
    return config.updated({"run.steps": steps, "data.epochs": None})
