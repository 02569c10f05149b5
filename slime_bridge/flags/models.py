"""The keys of an adapter and of a teacher."""

from typing import Any

from slime_bridge.flags.algorithm import is_built_in, is_sft, uses_lora
from slime_bridge.flags.flag import Verdict
from slime_bridge.flags.parse import Account
from slime_bridge.flags.weights import find_weights

_MEGATRON_MODULES = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    **{f"linear_{letter}": [f"{letter}_proj"] for letter in "qkv"},
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc1_gate": ["gate_proj"],
    "linear_fc1_up": ["up_proj"],
    "linear_fc2": ["down_proj"],
}
# With these, slime asks a server for the teacher's log-probabilities, and every reward is 0.
_SERVER_PLUGINS = {
    "--custom-rm-path": "rollout.on_policy_distillation.reward_func",
    "--custom-reward-post-process-path": "rollout.on_policy_distillation.post_process_rewards",
}


def lora_keys(account: Account) -> dict[str, Any]:
    if not uses_lora(account):
        return {}
    if account["--lora-adapter-path"]:  # miles refuses a rank or an alpha that is not the adapter's.
        account.judge("--target-modules", Verdict.NOT_NEEDED, "the adapter in `--lora-adapter-path` has its modules")
        return {"lora.rank": account["--lora-rank"] or None, "lora.alpha": account.given.get("--lora-alpha")}
    names = " ".join(account["--target-modules"] or []).replace(",", " ").split()
    targets = list(dict.fromkeys(each for name in names for each in _MEGATRON_MODULES.get(name, [name])))
    return {
        "lora.rank": account["--lora-rank"],
        "lora.alpha": account["--lora-alpha"],
        "lora.targets": None if targets in ([], ["all-linear"]) else targets,
    }


def is_only_distilled(account: Account) -> bool:
    has_plugins = all(is_built_in(account.given.get(name), path) for name, path in _SERVER_PLUGINS.items())
    return bool(account["--use-opd"] and has_plugins and account["--advantage-estimator"] == "grpo")


def teacher_keys(account: Account, is_named: bool) -> dict[str, Any]:
    """`is_named` if `--set` has the teacher."""
    if not account["--use-opd"] or is_sft(account):
        return {}
    keys: dict[str, Any] = {}
    if is_named:
        account.judge("--opd-teacher-load", Verdict.NOT_NEEDED, "`--set` names the teacher")
    elif account["--opd-teacher-load"]:
        keys["algorithm.teacher"] = find_weights(account, "--opd-teacher-load")
    else:
        account.problems.append(
            "--use-opd needs the teacher's weights, because miles runs it in the trainer and asks no server. "
            "Add --opd-teacher-load with its Hugging Face folder."
        )
    if account["--opd-type"] == "sglang":
        account.differ("--opd-type", "the teacher runs in the trainer and takes memory there. Its server is not needed")
    if account["--normalize-advantages"]:
        account.differ("--normalize-advantages", "the teacher's term is added after the whitening")
    if is_only_distilled(account):
        for name in (*_SERVER_PLUGINS, "--rm-url"):
            account.drop(name, "`algorithm.name=distill` learns from the teacher alone")
        keys["algorithm.name"] = "distill"
    return keys
