"""The keys of the update, where one flag's meaning depends on the others."""

import math
from typing import Any

from slime_bridge.flags.flag import Verdict
from slime_bridge.flags.layout import trainer_devices
from slime_bridge.flags.parse import Account
from slime_bridge.flags.table import AREAS, SFT_ROLLOUT

PLUGINS = "slime_bridge.plugins"
_GROUPED = ("grpo", "gspo", "cispo")
_DISCOUNTED = ("reinforce_plus_plus", "ppo")
_SFT_SWITCHES = ("--disable-compute-advantages-and-returns", "--debug-train-only")
_USED_BY_SFT = {
    *("--num-rollout", "--num-epoch", "--rollout-batch-size", "--rollout-seed", "--loss-type", *_SFT_SWITCHES),
    *("--calculate-per-token-loss", "--rollout-function-path", "--custom-config-path", "--entropy-coef"),
}


def is_built_in(path: str | None, name: str) -> bool:
    return path in (f"slime.{name}", f"miles.{name}")


def is_sft(account: Account) -> bool:
    return bool(account["--loss-type"] == "sft_loss")


def uses_lora(account: Account) -> bool:
    return bool(account["--lora-rank"] > 0 or account["--lora-adapter-path"])


def idle_flags(account: Account) -> dict[str, str]:
    """The flags that have no effect, in slime either, each with the reason."""
    if is_sft(account):
        areas = ("Rollout", "Algorithm", "Distillation", "Reward", "Plug-ins", "Evaluation")
        names = {flag.name for area in areas for flag in AREAS[area]} - _USED_BY_SFT | {"--entropy-coef"}
        names |= {"--rollout-num-gpus", "--rollout-num-gpus-per-engine", "--colocate", "--critic-lr"}
        names |= {name for name in account.given if name.startswith("--sglang-")}
        idle = dict.fromkeys(names, "SFT neither samples nor scores")
    else:
        idle = _idle_in_rl(account)
    is_constant, has_adapter = account["--lr-decay-style"] == "constant", uses_lora(account)
    rules = [
        (is_constant, ["--min-lr"], "the rate does not decay"),
        (is_constant and not account["--lr-warmup-fraction"], ["--lr-decay-iters"], "the rate does not decay"),
        (not has_adapter, [flag.name for flag in AREAS["LoRA"]], "there is no `--lora-rank` above 0"),
        (not account["--use-opd"], [flag.name for flag in AREAS["Distillation"]], "there is no `--use-opd`"),
        (account["--num-rollout"], ["--num-epoch"], "`--num-rollout` comes first"),
        (
            not account["--use-wandb"] or account["--wandb-mode"] == "disabled",
            [f"--wandb-{name}" for name in ("project", "team", "group", "host", "key", "mode")],
            "W&B is off",
        ),
    ]
    return idle | {name: why for applies, names, why in rules if applies for name in names}


def _idle_in_rl(account: Account) -> dict[str, str]:
    name = account["--advantage-estimator"]
    has_kl = (account["--use-kl-loss"] and account["--kl-loss-coef"]) or (account["--kl-coef"] and name not in _GROUPED)
    tis = ["--tis-clip", "--tis-clip-low", "--custom-tis-function-path"]
    evaluation = [flag.name for flag in AREAS["Evaluation"]] + ["--eval-function-path", "--eval-reward-key"]
    rules = [
        (not has_kl, ["--use-kl-loss", "--kl-loss-coef", "--kl-loss-type"], "no KL term has a weight"),
        (not account["--use-kl-loss"], ["--kl-loss-coef"], "there is no `--use-kl-loss`"),
        (not account["--use-tis"], tis, "there is no `--use-tis`"),
        (not account["--eval-interval"], evaluation, "there is no `--eval-interval`"),
        (name in _GROUPED, ["--kl-coef"], f"{name} puts no KL in the reward"),
        (name not in _GROUPED, ["--disable-grpo-std-normalization"], f"{name} does not divide by the deviation"),
        (name not in _DISCOUNTED, ["--gamma"], f"{name} does not discount"),
        (name != "ppo", ["--lambd", "--value-clip", "--critic-lr"], f"{name} has no critic"),
        (name == "cispo", ["--eps-clip-c"], "cispo has no dual clip"),
    ]
    return {flag: why for applies, flags, why in rules if applies for flag in flags}


def algorithm_keys(account: Account) -> dict[str, Any]:
    updates = _updates(account)
    keys = {
        "algorithm.reduction": "token" if account["--calculate-per-token-loss"] else "trajectory",
        "algorithm.minibatches": updates,
        "optim.betas": [account["--adam-beta1"], account["--adam-beta2"]],
        "optim.warmup_steps": -(-account["--lr-warmup-iters"] // updates) or None,
        "optim.decay_steps": -(-account["--lr-decay-iters"] // updates)
        if account.is_mapped("--lr-decay-iters")
        else None,
    }
    for name in ("--attention-dropout", "--hidden-dropout"):
        if name not in account.given:
            account.differ(name, "slime then trains with Megatron's dropout of 0.1. miles has none")
    return keys | (_sft_keys(account) if is_sft(account) else _policy_keys(account) | _correction_keys(account))


def _updates(account: Account) -> int:
    samples = (account["--rollout-batch-size"] or 0) * account["--n-samples-per-prompt"]
    size, steps = account["--global-batch-size"], account["--num-steps-per-rollout"]
    if samples and size and steps and size * steps != samples:
        account.problems.append(
            f"--global-batch-size {size} times --num-steps-per-rollout {steps} is not a round's {samples} samples. "
            "Remove one."
        )
    for name, value in (("--global-batch-size", size), ("--num-steps-per-rollout", steps)):
        if value and samples % value:
            account.problems.append(f"{name} {value} does not divide a round's {samples} samples. Change it.")
    if size or steps:
        account.judge(
            "--micro-batch-size", Verdict.NOT_NEEDED, "micro-batches are filled by tokens, to the same update"
        )
    elif samples % (size := account["--micro-batch-size"] * _data_parallel_size(account)):
        why = f"slime's default, {size}, does not divide a round's {samples} samples. Here all of them are trained"
        account.differ("--global-batch-size", why)
    return int(steps or max(1, samples // size))


def _data_parallel_size(account: Account) -> int:
    """In slime, whatever layout miles takes."""
    sizes = (account[f"--{kind}-parallel-size"] for kind in ("tensor-model", "pipeline-model", "context"))
    return max(1, trainer_devices(account) // int(math.prod(sizes)))


def _sft_keys(account: Account) -> dict[str, Any]:
    if not is_built_in(account["--rollout-function-path"] or f"slime.{SFT_ROLLOUT}", SFT_ROLLOUT):
        account.judge("--rollout-function-path", Verdict.UNSUPPORTED, f"SFT takes only slime.{SFT_ROLLOUT}")
    account.judge("--rollout-function-path", Verdict.MAPPED, "`algorithm.name=sft`, which applies the chat template")
    if account["--n-samples-per-prompt"] > 1:
        account.judge("--n-samples-per-prompt", Verdict.UNSUPPORTED, "SFT takes each record once")
    account.judge("--eval-interval", Verdict.DIFFERS, "SFT starts no engine, and is not evaluated")
    return {"algorithm.name": "sft", "data.apply_chat_template": True}


def _policy_keys(account: Account) -> dict[str, Any]:
    for switch in _SFT_SWITCHES:
        account.judge(switch, Verdict.UNSUPPORTED, "it goes only with `--loss-type sft_loss`")
    if is_built_in(account["--rollout-function-path"], SFT_ROLLOUT):
        account.judge("--rollout-function-path", Verdict.UNSUPPORTED, "it goes only with `--loss-type sft_loss`")
    if account["--rollout-top-p"] < 1 and account["--rollout-top-k"] == -1:
        account.differ("--rollout-top-p", "the nucleus has at most 2,048 tokens. `--rollout-top-k` allows more")
    name = account["--advantage-estimator"]
    keys = {"algorithm.name": name}
    if account["--use-kl-loss"] and account["--kl-loss-coef"]:
        keys["algorithm.kl_loss_coef"] = account["--kl-loss-coef"]
    if account["--custom-reward-post-process-path"]:
        account.judge("--disable-grpo-std-normalization", Verdict.MAPPED, "on `args`, for the post-processing")
        if name not in _DISCOUNTED:
            keys["algorithm.advantage"] = f"{PLUGINS}:processed_rewards"
    elif account.is_mapped("--disable-grpo-std-normalization"):
        keys |= {"algorithm.name": "dr_grpo"} if name == "grpo" else {"algorithm.advantage": f"{PLUGINS}:centered"}
    return keys


def _correction_keys(account: Account) -> dict[str, Any]:
    if not account["--use-tis"]:
        return {"algorithm.off_policy_correction": "clip" if account["--use-rollout-logprobs"] else "none"}
    account.judge("--use-rollout-logprobs", Verdict.UNSUPPORTED, "it does not go with `--use-tis`")
    if account["--custom-tis-function-path"]:
        for name in ("--use-tis", "--tis-clip", "--tis-clip-low"):
            account.judge(name, Verdict.MAPPED, "on `args`, for the TIS function")
        return {"algorithm.importance": f"{PLUGINS}:importance"}
    return {
        "algorithm.off_policy_correction": "truncate",
        "algorithm.importance_tokens": "all",
        "algorithm.importance_bounds": [account["--tis-clip-low"], account["--tis-clip"]],
    }
