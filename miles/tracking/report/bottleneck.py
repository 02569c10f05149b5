"""The part of a run that most likely limits its speed, and the key to change. Pure functions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_CAUSES = {
    "rollout": "Waiting for a batch",
    "train": "Training",
    "sync": "Sending the weights",
    "switch": "Switching between engines and trainer",
    "wait": "Waiting for the pool's devices",
    "eval": "Evaluation",
    "save": "Saving",
    "other": "Work in the driver",
}
PARTS = tuple(_CAUSES)
_MANY_DROPPED = 0.25
_MANY_TRUNCATED = 0.5


@dataclass(frozen=True)
class Evidence:
    """What a run's files say about its speed.

    `seconds` is by part. The others are shares: of the engines' time, of prompts and of replies.
    """

    config: Mapping[str, Any]
    seconds: Mapping[str, float]
    generating: float | None = None
    filtered: float = 0.0
    stale: float = 0.0
    truncated: float = 0.0


@dataclass(frozen=True)
class Bottleneck:
    """The part of a step that takes longest, and the key to change."""

    part: str
    cause: str
    key: str
    advice: str


def find_bottleneck(evidence: Evidence) -> Bottleneck | None:
    if not any(evidence.seconds.values()):
        return None
    part = max(evidence.seconds, key=evidence.seconds.__getitem__)
    advise = {"rollout": _for_rollout, "train": _for_training}.get(part)
    return Bottleneck(part, _CAUSES[part], *(advise(evidence) if advise else _for_overhead(part, evidence.config)))


def _for_rollout(evidence: Evidence) -> tuple[str, str]:
    config, waiting = evidence.config, evidence.seconds["rollout"] / sum(evidence.seconds.values())
    is_async, is_colocated = config.get("rollout.mode") == "async", config.get("placement.mode") == "colocate"
    if evidence.stale > _MANY_DROPPED:
        return "rollout.max_off_policy_steps", f"{evidence.stale:.0%} of the prompts went stale. Raise it."
    if evidence.filtered > _MANY_DROPPED and not config.get("rollout.over_sampling"):
        return "rollout.over_sampling", f"{evidence.filtered:.0%} of the prompts were filtered. Raise it, for spares."
    if evidence.generating is not None and evidence.generating < waiting / 2:
        reason = "The engines were idle for most of that, so rewards or tools are slow."
        if is_async:
            return "rollout.target_lag", f"{reason} Raise it, so that more episodes run at once."
        return "rollout.mode", f"{reason} Set it to async, or raise reward.workers if the reward is what takes long."
    if not is_async and not is_colocated:
        return "rollout.mode", "The trainer and the engines take turns. Set it to async, so that both work at once."
    if config.get("placement.mode") == "split":
        return "placement.mode", "The trainer's devices are idle meanwhile. With overlap, they generate too."
    if evidence.truncated > _MANY_TRUNCATED:
        return (
            "rollout.max_new_tokens",
            f"{evidence.truncated:.0%} of the replies run to this limit, so it sets the pace.",
        )
    if config.get("run.device") == "cpu":
        return "run.device", "The engines are busy, on a CPU. Set it to cuda on a machine with a GPU."
    if not is_async:
        return "rollout.mode", "Each step waits for its longest reply. With async, the next batch fills the engines."
    return "placement.rollout_devices", "The engines are kept busy. Give them more devices."


def _for_training(evidence: Evidence) -> tuple[str, str]:
    config = evidence.config
    if config.get("trainer.share_prefix") is False:
        return "trainer.share_prefix", "Set it to true, so that a group's prompt is computed once."
    if config.get("trainer.recompute"):
        return "trainer.recompute", "Each layer is computed twice. Set it to false if the memory allows."
    if config.get("optim.cpu_offload"):
        return "optim.cpu_offload", "The optimizer runs on the host. Set it to false if the memory allows."
    if config.get("run.device") == "cpu":
        return "run.device", "The trainer is on a CPU. Set it to cuda on a machine with a GPU."
    return "placement.trainer_devices", "Give the trainer more devices."


def _for_overhead(part: str, config: Mapping[str, Any]) -> tuple[str, str]:
    if part == "sync" and config.get("weights.transport") == "disk":
        return "weights.transport", "Set it to auto, which does not go through files."
    if part == "sync" and config.get("weights.verify_every") == 1:
        return "weights.verify_every", "Checksums are compared at every step. Raise it."
    if part == "switch" and config.get("placement.offload") == "always":
        return "placement.offload", "Set it to auto, which moves only what does not fit."
    if part == "switch" and config.get("placement.mode") != "split":
        return "placement.mode", "With split, nothing leaves a device."
    if part == "save" and not config.get("checkpoint.background"):
        return "checkpoint.background", "Set it to true, so that training goes on meanwhile, or save less often."
    return {
        "save": ("checkpoint.every", "Raise it."),
        "eval": ("eval.every", "Raise it, or evaluate on fewer prompts."),
        "wait": ("pool.devices", "Other jobs hold the devices. Start the pool with more, or run fewer jobs in it."),
        "other": ("rollout.hooks", "Hooks run between the steps. Look for a slow one, and at the run's disk."),
    }.get(part, ("rollout.prompts_per_step", "That takes as long for any batch, so take fewer and larger steps."))
