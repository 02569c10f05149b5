"""Mistakes that involve more than one key."""

import os
import re
from collections.abc import Iterator

from miles.config.own_settings import typed_secrets
from miles.config.schema import Config
from miles.config.tracking import tracking_problems


def common_problems(config: Config) -> Iterator[str]:
    if not config.model.path:
        yield "model.path is not set. Give a Hugging Face name or a folder, or start from `miles train quickstart`."
    yield from typed_secrets(config)
    for key, top_k in (("rollout.top_k", config.rollout.top_k), ("eval.top_k", config.eval.top_k)):
        if top_k == 0:
            yield f"{key}=0 leaves no token to sample. Use -1 for all."
    for name in config.run.env:
        if name not in os.environ:
            yield f"run.env names {name.partition('=')[0]}, which is not set. Export it, and give only its name."
    for name, secret in (("url", "token"), ("judge_url", "judge_key")):
        reference = config.references.get(("reward", name))
        typed = re.sub(r"\$\{[^}]*\}", "\0", reference.text) if reference else getattr(config.reward, name) or ""
        user, at, _ = typed.partition("//")[2].partition("/")[0].rpartition("@")
        if at and user.rstrip(":").rpartition(":")[2] != "\0":  # With no password, the user's name is the key.
            yield (
                f"reward.{name} holds a password, which would be saved with the run. Use reward.{secret}, which is not."
            )
    if config.cluster.nodes > 1 and not config.cluster.address:
        yield f"cluster.nodes={config.cluster.nodes} needs cluster.address. scripts/node.sh forms a cluster."
    if config.cluster.backend == "in_process" and config.cluster.address:
        yield "cluster.backend=in_process runs on this machine alone. Remove it, or cluster.address."


def training_problems(config: Config) -> Iterator[str]:
    yield from tracking_problems(config.tracking)
    rollout = config.rollout
    if rollout.temperature == 0:
        yield "rollout.temperature=0 gives equal replies and no log-probabilities to train on. Use a value above 0."
    if rollout.mode == "async" and rollout.target_lag == 0:
        yield "rollout.target_lag=0 never runs ahead. Use rollout.mode=sync for that."
    if rollout.mode == "async" and rollout.target_lag > rollout.max_off_policy_steps:
        yield (
            f"rollout.target_lag={rollout.target_lag} is above rollout.max_off_policy_steps="
            f"{rollout.max_off_policy_steps}, so groups would be too stale to train. Lower the one or raise the other."
        )
    if len(config.optim.betas) != 2:
        yield f"optim.betas={config.optim.betas} must be two numbers, such as [0.9,0.999]."
