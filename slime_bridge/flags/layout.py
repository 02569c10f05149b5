"""The keys that say where the trainer and the engines run, and how they are split."""

import json
import math
import re
from typing import Any

from slime_bridge.flags.flag import Verdict
from slime_bridge.flags.parse import Account

_TP, _EP = "--tensor-model-parallel-size", "--expert-model-parallel-size"
_NO_OFFLOAD = ("--no-offload-train", "--no-offload-rollout")


def layout_keys(account: Account, is_sft: bool) -> dict[str, Any]:
    keys = _trainer_keys(account) | {"placement.trainer_devices": trainer_devices(account)}
    if names := list(training_variables(account)):
        keys["run.env"] = names
    if not all(re.fullmatch(r"[A-Za-z_]\w*", name) for name in names):
        account.problems.append('--train-env-vars must map the names of variables to values, as in {"NAME": "1"}.')
    return keys if is_sft else keys | _placement_keys(account) | _engine_keys(account)


def trainer_devices(account: Account) -> int:
    return int(account["--actor-num-nodes"] * account["--actor-num-gpus-per-node"])


def training_variables(account: Account) -> dict[str, str]:
    given = account["--train-env-vars"] or {}
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in given.items()}


def _placement_keys(account: Account) -> dict[str, Any]:
    trainer, rollout = trainer_devices(account), account["--rollout-num-gpus"]
    mode = "split" if not account["--colocate"] else "overlap" if (rollout or 0) > trainer else "colocate"
    if mode == "overlap":
        account.judge("--colocate", Verdict.MAPPED, "`placement.mode=overlap`, because the engines have more devices")
    if mode == "colocate" and rollout not in (None, trainer):
        account.judge("--rollout-num-gpus", Verdict.HINT, f"with `--colocate` the engines take all {trainer} devices")
    stays = all(account[name] for name in _NO_OFFLOAD)
    for name in () if stays else _NO_OFFLOAD:
        account.judge(name, Verdict.HINT, "the plan offloads a side only if it does not fit")
    return {
        "placement.mode": mode,
        "placement.rollout_devices": trainer if mode == "colocate" else rollout,
        "placement.offload": "never" if stays else None,
    }


def _engine_keys(account: Account) -> dict[str, Any]:
    """With DP attention, a script's engine may have more devices than its heads can be split over."""
    size, model = account["--rollout-num-gpus-per-engine"], account.model or {}
    attention = model.get("attention") or model.get("latent_attention")
    if not attention or (tp := math.gcd(size, attention["heads"])) == size:
        return {}
    why = f"`engine.tp={tp}`, which divides the {attention['heads']} heads"
    account.judge("--rollout-num-gpus-per-engine", Verdict.MAPPED, why)
    experts = account["--sglang-ep-size"]
    return {"engine.tp": tp} | ({"engine.args.ep_size": math.gcd(experts, tp)} if experts > 1 else {})


def _trainer_keys(account: Account) -> dict[str, Any]:
    if not account["--use-dynamic-batch-size"]:
        account.judge("--max-tokens-per-gpu", Verdict.NOT_NEEDED, "there is no `--use-dynamic-batch-size`")
    tokens = account["--max-tokens-per-gpu"] if account["--use-dynamic-batch-size"] else None
    tp = _tensor_parallel_size(account)
    return {
        "model.dtype": "bfloat16" if account["--bf16"] else None,
        "trainer.max_tokens_per_microbatch": tokens and tokens * account["--context-parallel-size"],
        "trainer.tp": tp,
        "trainer.ep": _expert_parallel_size(account, tp),
        "trainer.recompute": bool(account["--recompute-granularity"]),
        "weights.bucket_mib": account["--update-weight-buffer-size"] / 2**20,
        "weights.transport": "delta" if account["--update-weight-mode"] == "delta" else None,
    }


def _tensor_parallel_size(account: Account) -> int:
    """miles does not split a key-value head."""
    attention = (account.model or {}).get("attention")
    tp = math.gcd(account[_TP], attention["kv_heads"] if attention else 0)
    if tp != account[_TP]:
        account.judge(_TP, Verdict.MAPPED, f"`trainer.tp={tp}`, which divides the key-value heads")
    return tp


def _expert_parallel_size(account: Account, tp: int) -> int:
    """miles splits each expert as it splits attention. With fewer groups of experts, a device holds as much."""
    pp, ep = account["--pipeline-model-parallel-size"], account[_EP]
    if account["--expert-tensor-parallel-size"] in (None, tp) or not (ep > 1 or account["--num-experts"]):
        account.judge("--expert-tensor-parallel-size", Verdict.NOT_NEEDED, "any experts are split as `trainer.tp` says")
    elif (fitting := math.gcd(ep, trainer_devices(account) // (tp * pp))) != ep:
        account.judge(_EP, Verdict.MAPPED, f"`trainer.ep={fitting}`, as each expert is also split over {tp} devices")
        return fitting
    return int(ep)
