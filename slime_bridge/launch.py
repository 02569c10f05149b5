"""What a launch adds to the recipe: the run to resume, the Ray cluster of a job, and variables."""

import os
import re
from collections.abc import Mapping
from typing import Any

import miles
from slime_bridge.flags.checkpoints import prepare_resume
from slime_bridge.flags.layout import training_variables
from slime_bridge.flags.parse import Account
from slime_bridge.flags.table import FLAGS

_WANDB = {"--wandb-key": "WANDB_API_KEY", "--wandb-group": "WANDB_RUN_GROUP", "--wandb-host": "WANDB_BASE_URL"}


def launch(account: Account, recipe: dict[str, Any]) -> None:
    os.environ.update(training_variables(account))
    os.environ.update({variable: account[name] for name, variable in _WANDB.items() if account.is_mapped(name)})
    cluster = job_cluster(os.environ, account["--actor-num-nodes"]) | recipe.get("cluster", {})
    prepare_resume(account)
    try:
        miles.train(recipe | {"cluster": cluster})
    except miles.ConfigError as error:
        named = set(re.findall(r"\w+\.\w+", str(error)))
        pairs = [f"{flag.key} is {flag.name}" for flag in FLAGS.values() if flag.key in named]
        error.add_note("; ".join([*pairs, "--set KEY=VALUE sets any key."]))
        raise


def job_cluster(environment: Mapping[str, str], nodes: int) -> dict[str, Any]:
    """Ray 2.61's job supervisor gives its entry point the head's `host:port`, and its own authentication variables.

    Outside a job, RAY_ADDRESS may be the dashboard's URL or `auto`, which name no cluster that miles could join.
    """
    address = environment.get("RAY_ADDRESS", "")
    return {"address": address, "nodes": nodes} if re.fullmatch(r"[^/]+:\d+", address) else {}
